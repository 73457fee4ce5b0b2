//! Which workers an attempt starts on. A protected trainer's global batch stays the same only at some
//! sizes, and only some workers have its snapshot.

use std::cmp::Reverse;

use super::member_status::MemberStatus;
use super::protection::{report_of, usable_sizes};
use super::state::{Member, Quorum, count_ranks};
use super::transition::Transition;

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
