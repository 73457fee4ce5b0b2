//! Finds the incident that explains the others, since one fault makes many ranks fail.

use super::incident::{Cause, Incident};
use super::inputs::{Worker, WorkerHealth};
use super::loss::Loss;
use super::member_status::MemberStatus;

/// One of `workers` that ended before its processes were started.
pub(super) fn before_start<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> Option<Incident> {
    let incidents = workers.into_iter().filter_map(|worker| {
        let cause = match &worker.health {
            WorkerHealth::Crashed(exit) => Cause::Failure(exit.clone()),
            WorkerHealth::Lost(reason) => Cause::Loss(reason.clone()),
            WorkerHealth::Terminating => Cause::Loss(Loss::Signalled),
            WorkerHealth::Present | WorkerHealth::Retired | WorkerHealth::Superseded => return None,
        };
        Some(Incident { worker: worker.id.clone(), rank: None, cause })
    });
    incidents.min_by_key(|incident| !incident.is_failure())
}

/// When a machine goes, its peers crash in ways that look like their own fault. So a loss explains
/// everything. Otherwise the blame goes to the first rank that failed without having lost a peer.
pub(super) fn of_attempt(members: &[MemberStatus<'_>], dropped: &[&MemberStatus<'_>]) -> Option<Incident> {
    let losses = members.iter().filter_map(MemberStatus::incident_of_loss);
    // A loss with a known cause goes before a signal, which may yet turn out to be a failure.
    let lost = losses.min_by_key(|incident| incident.cause == Cause::Loss(Loss::Signalled));
    let silent = || Some(dropped.iter().find(|status| !status.member.finished)?.incident_of_silence());
    lost.or_else(silent).or_else(|| first_failure(members))
}

pub(super) fn first_failure<'a>(members: impl IntoIterator<Item = &'a MemberStatus<'a>>) -> Option<Incident> {
    let failures = members
        .into_iter()
        .flat_map(|status| status.failures().map(move |(rank, exit)| (status, rank, exit)));
    let (status, rank, exit) = failures.min_by_key(|(_, rank, exit)| (exit.cause, exit.at, *rank))?;
    Some(status.incident(rank, Cause::Failure(exit.clone())))
}

/// A newcomer has work ahead of it, so even an exit with code 0 is a failure.
pub(super) fn of_newcomer(newcomer: &MemberStatus<'_>) -> Option<Incident> {
    first_failure([newcomer]).or_else(|| {
        let (rank, exit) = newcomer.successes().next()?;
        Some(newcomer.incident(rank, Cause::Failure(exit.clone())))
    })
}
