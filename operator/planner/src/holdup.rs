//! Ranks that the others wait for, from what rank 0 reports. No figure that changes gets into the status.

use crate::event::{Event, EventType};
use roundel_api::{Holdup, HorovodJob, HorovodJobStatus};
use roundel_membership::machine::{Cause, Incident, MembershipState, Stage};
use roundel_membership::{Diagnosis, MissingRank, Rank, Stall, WorkerId};

use super::report::{LONGEST_NOTE, counted, event, shortened};
use super::{Observed, ledger};

const MISSING: &str = "RanksMissing";
const SLOW: &str = "RanksSlow";
const MOST_DESCRIBED: usize = 3;
const MOST_TENSORS: usize = 3;
const LONGEST_NAME: usize = 64;

/// Each with the worker that says so, rank 0's first.
fn diagnoses<'a>(
    ledger: &'a MembershipState,
    observed: &'a Observed,
) -> impl Iterator<Item = (&'a WorkerId, &'a Diagnosis)> {
    let members =
        ledger.members().iter().filter(|_| matches!(ledger.stage(), Stage::Running | Stage::Finishing));
    let reports =
        members.filter_map(|member| Some((member, &observed.last_report.get(&member.worker)?.report)));
    reports
        .filter(|(member, report)| {
            (report.attempt, report.incarnation) == (ledger.attempt(), member.incarnation)
        })
        .flat_map(|(member, report)| {
            let running = report.processes.iter().filter(|process| process.exit.is_none());
            running.filter_map(|process| Some((&member.worker, process.diagnosis.as_deref()?)))
        })
}

fn stall<'a>(
    ledger: &'a MembershipState,
    observed: &'a Observed,
) -> Option<(&'a WorkerId, &'a Diagnosis, &'a Stall)> {
    diagnoses(ledger, observed).find_map(|(witness, diagnosis)| {
        Some((witness, diagnosis, diagnosis.stall.as_ref().filter(|stall| !stall.missing.is_empty())?))
    })
}

struct Places<'a> {
    ledger: &'a MembershipState,
    status: &'a HorovodJobStatus,
    observed: &'a Observed,
    diagnosis: &'a Diagnosis,
}

impl Places<'_> {
    /// Ranks that hang cannot follow a change of membership, and then their numbers are of an older one.
    fn pod(&self, rank: Rank) -> Option<&str> {
        let mut slots =
            self.ledger.members().iter().flat_map(|member| member.host.ports.iter().map(move |_| member));
        let member = slots.nth(rank.0 as usize)?;
        (self.diagnosis.membership_id == self.ledger.membership_id()).then_some(&member.worker.0)
    }

    fn subject(&self, rank: Rank) -> String {
        let Some(pod) = self.pod(rank) else { return format!("Rank {rank}") };
        match ledger::node_of(pod, self.status, self.observed) {
            Some(node) => format!("Rank {rank} (pod {pod} on node {node})"),
            None => format!("Rank {rank} (pod {pod})"),
        }
    }

    fn absence(&self, MissingRank { rank, tensors, silent }: &MissingRank) -> String {
        let names =
            tensors.iter().take(MOST_TENSORS).map(|name| format!("{:?}", shortened(name, LONGEST_NAME)));
        let (names, more) = (names.collect::<Vec<_>>().join(", "), tensors.len() > MOST_TENSORS);
        let verb = if *silent { "does not answer, and others wait for" } else { "has not submitted" };
        format!("{} {verb} {names}{}.", self.subject(*rank), if more { " and more" } else { "" })
    }

    fn stall(&self, stall: &Stall) -> String {
        let described = stall.missing.iter().map(|absence| self.absence(absence));
        summary(described, stall.ranks as usize, "missing")
    }
}

fn summary(sentences: impl Iterator<Item = String>, total: usize, state: &str) -> String {
    let mut sentences: Vec<_> = sentences.take(MOST_DESCRIBED).collect();
    if total > sentences.len() {
        sentences.push(format!("In all, {} are {state}.", counted(total, "rank")));
    }
    shortened(&sentences.join(" "), LONGEST_NOTE)
}

fn find(status: &HorovodJobStatus, ledger: &MembershipState, observed: &Observed) -> Option<Holdup> {
    let holdup = |reason: &str, ranks: Vec<Rank>, message| Holdup {
        reason: reason.into(),
        ranks: ranks.into_iter().take(Diagnosis::MAX_NAMED_RANKS).map(|rank| rank.0).collect(),
        message,
    };
    if let Some((_, diagnosis, stall)) = stall(ledger, observed) {
        let message = Places { ledger, status, observed, diagnosis }.stall(stall);
        return Some(holdup(MISSING, stall.missing.iter().map(|absence| absence.rank).collect(), message));
    }
    let (_, diagnosis) = diagnoses(ledger, observed).find(|(_, diagnosis)| !diagnosis.slow.is_empty())?;
    let places = Places { ledger, status, observed, diagnosis };
    let described =
        diagnosis.slow.iter().map(|rank| format!("{} keeps the others waiting.", places.subject(*rank)));
    Some(holdup(SLOW, diagnosis.slow.clone(), summary(described, diagnosis.slow.len(), "slow")))
}

pub fn update(status: &mut HorovodJobStatus, ledger: &MembershipState, observed: &Observed) -> Option<Event> {
    let is_running = matches!(ledger.stage(), Stage::Running | Stage::Finishing);
    // An operator that has just started has heard nothing, which is no news.
    if is_running
        && ledger.members().first().is_some_and(|first| !observed.last_report.contains_key(&first.worker))
    {
        return None;
    }
    let found = find(status, ledger, observed);
    match (std::mem::replace(&mut status.holdup, found), &status.holdup) {
        (Some(old), Some(new)) if (&old.reason, &old.ranks) == (&new.reason, &new.ranks) => None,
        (_, Some(new)) => Some(event(EventType::Warning, &new.reason, &new.message)),
        (Some(_), None) if is_running => {
            Some(event(EventType::Normal, "RanksInStep", "No rank keeps the others waiting any longer."))
        }
        (_, None) => None,
    }
}

/// The stall that has lasted for longer than the job allows, if there is one.
pub fn overdue(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    observed: &Observed,
) -> Option<Incident> {
    let limit = job.spec.runtime.stall_timeout_seconds?;
    let (witness, diagnosis, stall) =
        stall(ledger, observed).filter(|found| found.2.seconds >= limit.into())?;
    let (places, rank) = (Places { ledger, status, observed, diagnosis }, stall.missing[0].rank);
    let worker = WorkerId(places.pod(rank).unwrap_or(&witness.0).into());
    let account = format!("The job stalled for its stallTimeoutSeconds of {limit}. {}", places.stall(stall));
    Some(Incident { worker, rank: Some(rank), cause: Cause::Stall(account) })
}
