//! Memberships that the ranks give up although no member has gone, as after an error in the engine.
//! One such reset is a hiccup. Many with no new step between them are a fault of the program.

use std::time::Duration;

use super::incident::Cause;
use super::member_status::MemberStatus;
use super::state::{ElasticRun, Resets};
use super::transition::Transition;

/// When a membership breaks, news of the cause is usually just behind.
const MIN_RESET_DELAY: Duration = Duration::from_secs(1);
/// Further resets with no new step count as failures. A rank gives up on NCCL a little sooner, with
/// a better message.
const MAX_FREE_RESETS: u32 = 6;

impl Transition<'_> {
    /// Whether members that have given their membership up may have the next.
    pub(super) fn is_reset_due(&mut self, run: &ElasticRun, members: &[MemberStatus<'_>]) -> bool {
        let delay = self.backoff(MIN_RESET_DELAY, futile_resets(run, members).saturating_sub(1));
        run.changed_at.is_none_or(|at| self.is_past(at + delay))
    }

    /// Takes note that the same `members` get a new membership.
    pub(super) fn count_reset(&mut self, run: &mut ElasticRun, members: &[MemberStatus<'_>]) {
        let count = futile_resets(run, members) + 1;
        run.resets = Resets { count, step: run.resets.step.max(latest_step(members)) };
        if count > MAX_FREE_RESETS
            && let Some(first) = members.iter().find(|member| member.has_abandoned(self.state.membership_id))
        {
            self.record(first.incident(first.first_rank, Cause::ResetLoop(count)));
        }
    }
}

/// The resets since the members last got further than before.
fn futile_resets(run: &ElasticRun, members: &[MemberStatus<'_>]) -> u32 {
    if latest_step(members) > run.resets.step { 0 } else { run.resets.count }
}

fn latest_step(members: &[MemberStatus<'_>]) -> u64 {
    members.iter().filter_map(MemberStatus::step).max().unwrap_or(0)
}
