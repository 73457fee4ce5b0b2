//! The stages `Running` and `Finishing`, for processes that cannot follow a change of membership:
//! they complete together, or are stopped together.

use super::incident::Incident;
use super::member_status::MemberStatus;
use super::state::{Stage, StopCause};
use super::transition::Transition;
use super::{protection, root_cause, silence};
use crate::Activity;

impl Transition<'_> {
    pub(super) fn supervise(&mut self, members: &[MemberStatus<'_>]) {
        for (member, status) in self.state.members.iter_mut().zip(members) {
            member.finished = status.is_finished();
        }
        if members.iter().any(MemberStatus::has_success) {
            self.state.stage = Stage::Finishing;
        }
        // Once `elastic.run` has returned, only rank 0 has anything left to lose. Until then any
        // rank may have output of its own to write, even after another has exited 0.
        let has_returned = members.iter().any(|member| member.any_is(Activity::Left));
        let needed = if has_returned { &members[..members.len().min(1)] } else { members };
        let is_cut_off = silence::cut_off(members);
        let is_lost = |member: &MemberStatus<'_>| member.loss().is_some() || is_cut_off(member);
        if members.iter().any(|member| member.failures().next().is_some()) || needed.iter().any(is_lost) {
            self.stop(StopCause::Fault);
        } else if self.state.stage == Stage::Finishing {
            if members.iter().all(|member| member.is_finished() || is_lost(member)) {
                self.complete(members);
            }
        } else if self.desired == 0 || (!has_returned && self.is_resized(members)) {
            self.stop(StopCause::Resize);
        } else {
            self.excuse_unstarted();
        }
    }

    /// A stall counts as a failure, or a job that always hangs would restart for ever.
    pub(super) fn stop_stalled(&mut self, stall: Incident) {
        self.stop(StopCause::Stall);
        self.record(stall);
    }

    fn stop(&mut self, cause: StopCause) {
        self.state.stage = Stage::Stopping { since: self.inputs.now, cause };
    }

    fn complete(&mut self, members: &[MemberStatus<'_>]) {
        self.state.stage = Stage::Complete;
        for lost in members.iter().filter(|member| !member.is_finished()) {
            self.incidents.push(lost.incident_of_loss().unwrap_or_else(|| lost.incident_of_silence()));
        }
        self.close_terminations();
    }

    /// A job that is to grow by a restart trains on while its new workers fail, and retries them.
    fn excuse_unstarted(&mut self) {
        if let Some(incident) = root_cause::before_start(self.unstarted_workers()) {
            self.record(incident.excused());
        } else if self.desired <= self.state.members.len() {
            self.state.failed_joins = None;
        }
    }

    /// An elastic job that started short of workers is not restarted just because more have come, unless
    /// it is protected, and so loses nothing by that.
    fn is_resized(&self, members: &[MemberStatus<'_>]) -> bool {
        if members.iter().any(|member| member.is_retired() || member.is_superseded()) {
            return true;
        }
        if protection::is_protected(self.inputs.workers) {
            return self.has_better_size(members);
        }
        let is_asked = Some(self.desired) != self.state.initial_workers() && self.desired != members.len();
        is_asked && self.ready_workers().len() == self.desired && self.next_members().len() != members.len()
    }
}
