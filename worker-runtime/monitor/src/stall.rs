//! Finds which ranks have not submitted what, from the answers to a roll call. It does no I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use roundel_collectives::Rank;
use roundel_membership::{Diagnosis, MissingRank, Stall};

use roundel_engine::SetId;
use roundel_engine::tracker::{MAX_OVERDUE, OpKey, Overdue, RankStatus};

const MOST_SUSPECTS: usize = 32;
/// Users search for the first sentence, which is Horovod's.
const HEADLINE: &str =
    "One or more tensors were submitted to be reduced, gathered or broadcasted by subset of ranks";

/// The overdue requests of all ranks, each once, the oldest first.
pub(crate) fn suspects(answers: &[Option<RankStatus>]) -> Vec<&Overdue> {
    let mut all: Vec<_> = answers.iter().flatten().flat_map(|answer| &answer.overdue).collect();
    all.sort_by_key(|overdue| Reverse(overdue.waited));
    let mut seen = rustc_hash::FxHashSet::default();
    all.into_iter().filter(|overdue| seen.insert(&overdue.subject)).take(MOST_SUSPECTS).collect()
}

struct Missing {
    names: Vec<String>,
    waited: Duration,
    silent: bool,
}

#[derive(Default)]
pub(crate) struct Finding(BTreeMap<usize, Missing>);

impl Finding {
    /// The answers' counts are of the subjects `asked`. A rank that gave no answer has `None`.
    pub(crate) fn of(answers: &[Option<RankStatus>], asked: &[OpKey], sets: &[Arc<[Rank]>]) -> Self {
        let mut finding = Self::default();
        for overdue in suspects(answers) {
            let OpKey { set, .. } = overdue.subject;
            let Some(index) = asked.iter().position(|each| *each == overdue.subject) else { continue };
            for &Rank(rank) in sets.get(set.0).into_iter().flat_map(|members| members.iter()) {
                match answers.get(rank).and_then(Option::as_ref) {
                    None => finding.add(rank, overdue, true),
                    Some(answer) if overdue.matched || (answer.joined && set == SetId::GLOBAL) => {}
                    Some(answer) if answer.counts.get(index) == Some(&0) => finding.add(rank, overdue, false),
                    Some(_) => {}
                }
            }
        }
        finding
    }

    pub(crate) fn add(&mut self, rank: usize, overdue: &Overdue, silent: bool) {
        let missing =
            self.0.entry(rank).or_insert(Missing { names: Vec::new(), waited: overdue.waited, silent });
        if missing.names.len() < MAX_OVERDUE && !missing.names.contains(&overdue.subject.name) {
            missing.names.push(overdue.subject.name.clone());
        }
    }

    /// `None` if no rank is missing.
    pub(crate) fn waited(&self) -> Option<Duration> {
        self.0.values().map(|missing| missing.waited).max()
    }

    /// Each missing rank, with what it lacks.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = (usize, String)> {
        self.0.iter().map(|(rank, missing)| (*rank, listed(&missing.names)))
    }

    pub(crate) fn warning(&self, shut_down_after: Option<Duration>) -> String {
        let seconds = self.waited().unwrap_or_default().as_secs();
        let mut text = format!(
            "roundel: {HEADLINE} and have waited {seconds} s for the rest. \
             Make the same calls on every rank, unless one is meant to be busy this long.\nMissing ranks:"
        );
        for (rank, missing) in &self.0 {
            let mark = if shut_down_after.is_some_and(|time| missing.waited >= time) { "!" } else { "" };
            let silent = if missing.silent { " (it does not answer)" } else { "" };
            let _ = write!(text, "\n{rank}{mark}: {}{silent}", listed(&missing.names));
        }
        text
    }

    /// Why the engine stops, if it is time.
    pub(crate) fn verdict(&self, shut_down_after: Option<Duration>) -> Option<String> {
        let time = shut_down_after?;
        let (rank, missing) = self.0.iter().find(|(_, missing)| missing.waited >= time)?;
        Some(format!(
            "rank {rank} has not submitted {} within the {} s of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
            listed(&missing.names),
            time.as_secs_f64()
        ))
    }

    pub(crate) fn report(&self) -> Option<Stall> {
        let missing = self.0.iter().take(Diagnosis::MAX_NAMED_RANKS).map(|(rank, missing)| MissingRank {
            rank: roundel_membership::Rank(*rank as u32),
            tensors: missing.names.clone(),
            silent: missing.silent,
        });
        Some(Stall {
            seconds: self.waited()?.as_secs(),
            ranks: self.0.len() as u32,
            missing: missing.collect(),
        })
    }
}

/// A name must not start a line of its own, or steer a terminal.
fn listed(names: &[String]) -> String {
    format!("[{}]", names.join(", ").replace(char::is_control, "\u{fffd}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing(set: usize, matched: bool, others: [Option<(usize, bool)>; 3]) -> Vec<usize> {
        let subject = OpKey { set: SetId(set), name: "loss".into() };
        let overdue = vec![Overdue { subject: subject.clone(), waited: Duration::from_secs(61), matched }];
        let status = |(count, joined)| RankStatus { counts: vec![count], joined, ..RankStatus::default() };
        let mut answers = vec![Some(RankStatus { overdue, ..status((1, false)) })];
        answers.extend(others.map(|other| other.map(status)));
        let sets = [(0..4).map(Rank).collect(), [Rank(0), Rank(2)].into()];
        Finding::of(&answers, &[subject], &sets).ranks().map(|(rank, _)| rank).collect()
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
