//! Which workers a protected trainer starts on. Its global batch stays the same only at some sizes,
//! and only some workers have its snapshot.

use std::cmp::Reverse;

use super::inputs::{Worker, WorkerHealth};
use super::member_status::MemberStatus;
use super::state::{Member, Quorum, count_ranks};
use super::transition::Transition;
use crate::Report;

fn report_of(worker: &Worker) -> Option<&Report> {
    Some(&worker.last_report.as_ref()?.report)
}

/// The numbers of ranks that the job's trainer can go on at, if it is protected. Workers that are on
/// their way out have no say, since their successors may run another script.
pub fn usable_sizes(workers: &[Worker]) -> Option<&[u32]> {
    let present = workers.iter().filter(|worker| worker.health == WorkerHealth::Present);
    let informed = present.filter_map(report_of).filter(|report| !report.protection.sizes.is_empty());
    Some(&informed.max_by_key(|report| report.attempt)?.protection.sizes)
}

/// Whether a protected trainer runs now.
pub(super) fn is_protected(workers: &[Worker]) -> bool {
    workers.iter().filter_map(report_of).any(Report::is_protected)
}

impl Transition<'_> {
    /// The members of an attempt that would start now.
    pub(super) fn next_members(&self) -> Vec<Member> {
        let workers = self.inputs.workers;
        let Some(sizes) = usable_sizes(workers) else { return self.ready_workers() };
        let ready = workers.iter().enumerate().filter_map(|(index, each)| Some((index, each.as_member()?)));
        let mut chosen: Vec<_> = ready.collect();
        chosen.sort_by_key(|(index, _)| {
            Reverse(report_of(&workers[*index]).map(|report| report.protection.snapshot_attempt))
        });
        chosen.truncate(self.desired);
        let mut ranks: usize = chosen.iter().map(|(_, member)| member.slots()).sum();
        while !sizes.contains(&(ranks as u32))
            && let Some((_, last)) = chosen.pop()
        {
            ranks -= last.slots();
        }
        chosen.sort_by_key(|(index, _)| *index);
        chosen.into_iter().map(|(_, member)| member).collect()
    }

    /// Whether a protected trainer should restart, because it cannot use its size or could use a larger one.
    pub(super) fn has_better_size(&self, members: &[MemberStatus<'_>]) -> bool {
        let Some(sizes) = usable_sizes(self.inputs.workers) else { return false };
        let (ranks, next) = (self.state.world_size(), self.next_members());
        !sizes.contains(&(ranks as u32))
            || members.len() > self.desired
            || (count_ranks(&next) > ranks && self.quorum(&next) == Quorum::Met)
    }
}
