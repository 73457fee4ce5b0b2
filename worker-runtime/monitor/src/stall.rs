//! Finds which ranks have not submitted what, from the answers to a status poll. It does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roundel_collectives::Rank;
use roundel_engine::SetId;
use roundel_engine::tracker::{MAX_OVERDUE, OpKey, Overdue, RankStatus};
use roundel_membership::{Diagnosis, MissingRank, Stall};

/// How many overdue operations a poll asks about.
const MAX_SUSPECTS: usize = 32;
/// Users search for the first sentence, which is Horovod's.
const HEADLINE: &str =
    "One or more tensors were submitted to be reduced, gathered or broadcasted by subset of ranks";

/// The overdue operations of all ranks, each once, the oldest first.
pub(crate) fn oldest_overdue(answers: &[Option<RankStatus>]) -> Vec<&Overdue> {
    let mut all: Vec<_> = answers.iter().flatten().flat_map(|answer| &answer.overdue).collect();
    all.sort_by_key(|overdue| Reverse(overdue.waited));
    let mut seen = rustc_hash::FxHashSet::default();
    all.into_iter().filter(|overdue| seen.insert(&overdue.key)).take(MAX_SUSPECTS).collect()
}

/// Why a rank counts as missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Evidence {
    /// It says that it has not submitted the operation.
    NotSubmitted,
    /// It says nothing, so it is frozen or cut off.
    NoAnswer,
}

struct Missing {
    /// The operations that wait for it, the oldest first.
    names: Vec<String>,
    /// How long the oldest has waited.
    waited: Duration,
    evidence: Evidence,
}

/// The ranks that overdue operations wait for.
#[derive(Default)]
pub(crate) struct MissingRanks(BTreeMap<Rank, Missing>);

impl MissingRanks {
    /// `answers` are by rank, to a poll about the keys `asked`. `sets` holds each process set's ranks.
    pub(crate) fn find(answers: &[Option<RankStatus>], asked: &[OpKey], sets: &[Arc<[Rank]>]) -> Self {
        let mut missing = Self::default();
        for overdue in oldest_overdue(answers) {
            let set = overdue.key.set;
            let Some(index) = asked.iter().position(|key| *key == overdue.key) else { continue };
            for &rank in sets.get(set.0).into_iter().flat_map(|members| members.iter()) {
                match answers.get(rank.0).and_then(Option::as_ref) {
                    None => missing.add(rank, overdue, Evidence::NoAnswer),
                    Some(answer) if overdue.matched || (answer.joined && set == SetId::GLOBAL) => {}
                    Some(answer) if answer.open_counts.get(index) == Some(&0) => {
                        missing.add(rank, overdue, Evidence::NotSubmitted);
                    }
                    Some(_) => {}
                }
            }
        }
        missing
    }

    /// Add a rank's oldest operation first.
    pub(crate) fn add(&mut self, rank: Rank, overdue: &Overdue, evidence: Evidence) {
        let missing =
            self.0.entry(rank).or_insert(Missing { names: Vec::new(), waited: overdue.waited, evidence });
        if missing.names.len() < MAX_OVERDUE && !missing.names.contains(&overdue.key.name) {
            missing.names.push(overdue.key.name.clone());
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each missing rank, with a list of what it has not submitted.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = (Rank, String)> {
        self.0.iter().map(|(rank, missing)| (*rank, format_names(&missing.names)))
    }

    pub(crate) fn warning(&self, shut_down_after: Option<Duration>) -> String {
        let seconds = self.longest_wait().unwrap_or_default().as_secs();
        let mut text = format!(
            "{HEADLINE} and have waited {seconds} s for the rest. \
             Make the same calls on every rank, unless one is meant to be busy this long.\nMissing ranks:"
        );
        for (rank, missing) in &self.0 {
            let mark = if shut_down_after.is_some_and(|time| missing.waited >= time) { "!" } else { "" };
            let note = match missing.evidence {
                Evidence::NotSubmitted => "",
                Evidence::NoAnswer => " (it does not answer)",
            };
            let _ = write!(text, "\n{rank}{mark}: {}{note}", format_names(&missing.names));
        }
        text
    }

    /// Why the engine must stop, if the stall has lasted for long enough.
    pub(crate) fn shutdown_reason(&self, shut_down_after: Option<Duration>) -> Option<String> {
        let time = shut_down_after?;
        let (rank, missing) = self.0.iter().find(|(_, missing)| missing.waited >= time)?;
        Some(format!(
            "rank {rank} has not submitted {} within the {} s of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
            format_names(&missing.names),
            time.as_secs_f64()
        ))
    }

    /// The form in which the launcher is told. `None` if no rank is missing.
    pub(crate) fn to_stall(&self) -> Option<Stall> {
        let missing = self.0.iter().take(Diagnosis::MAX_NAMED_RANKS).map(|(rank, missing)| MissingRank {
            rank: roundel_membership::Rank(rank.0 as u32),
            tensors: missing.names.clone(),
            silent: missing.evidence == Evidence::NoAnswer,
        });
        Some(Stall {
            seconds: self.longest_wait()?.as_secs(),
            ranks: self.0.len() as u32,
            missing: missing.collect(),
        })
    }

    fn longest_wait(&self) -> Option<Duration> {
        self.0.values().map(|missing| missing.waited).max()
    }
}

/// Control characters are replaced, since a name must not start a line of its own or steer a terminal.
fn format_names(names: &[String]) -> String {
    format!("[{}]", names.join(", ").replace(char::is_control, "\u{fffd}"))
}

/// A stall is warned of when it is found, and again each time that the warning time has passed.
#[derive(Default)]
pub(crate) struct WarningTimer {
    warned_at: Option<Instant>,
}

impl WarningTimer {
    /// Whether a stall that has been warned of goes on.
    pub(crate) fn is_running(&self) -> bool {
        self.warned_at.is_some()
    }

    /// Whether to warn now. If so, the timer starts again.
    pub(crate) fn is_due(
        &mut self,
        missing: &MissingRanks,
        interval: Option<Duration>,
        now: Instant,
    ) -> bool {
        if missing.is_empty() {
            self.warned_at = None;
            return false;
        }
        let is_due = self.warned_at.is_none_or(|at| now - at >= interval.unwrap_or_default());
        if is_due {
            self.warned_at = Some(now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing(set: usize, matched: bool, others: [Option<(usize, bool)>; 3]) -> Vec<usize> {
        let key = OpKey { set: SetId(set), name: "loss".into() };
        let overdue = vec![Overdue { key: key.clone(), waited: Duration::from_secs(61), matched }];
        let status =
            |(count, joined)| RankStatus { open_counts: vec![count], joined, ..RankStatus::default() };
        let mut answers = vec![Some(RankStatus { overdue, ..status((1, false)) })];
        answers.extend(others.map(|other| other.map(status)));
        let sets = [(0..4).map(Rank).collect(), [Rank(0), Rank(2)].into()];
        MissingRanks::find(&answers, &[key], &sets).ranks().map(|(rank, _)| rank.0).collect()
    }

    #[test]
    fn only_a_member_that_could_submit_and_has_not_is_missing() {
        let (has, lacks, joined) = (Some((1, false)), Some((0, false)), Some((0, true)));
        assert_eq!(missing(0, false, [has, lacks, None]), [2, 3]);
        assert_eq!(missing(0, false, [joined, has, lacks]), [3]);
        assert_eq!(missing(1, false, [lacks, joined, None]), [2]);
    }

    #[test]
    fn a_long_transfer_blames_only_ranks_that_do_not_answer() {
        assert_eq!(missing(0, true, [Some((0, false)), None, Some((1, false))]), [2]);
    }
}
