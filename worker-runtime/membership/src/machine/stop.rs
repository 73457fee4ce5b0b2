//! The stage `Stopping`: waits for every member's last word, and then finds the root cause.

use std::time::Duration;

use super::incident::Incident;
use super::inputs::RestartPolicy;
use super::member_status::MemberStatus;
use super::state::{FailureCause, Stage, StopCause};
use super::transition::Transition;
use super::{root_cause, silence};
use crate::Timestamp;

/// How long members have to stop. One that has not answered by then is dropped, unless it saves a checkpoint.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);

impl Transition<'_> {
    pub(super) fn await_stop(&mut self, members: &[MemberStatus<'_>], since: Timestamp, cause: StopCause) {
        let deadline = since.max(self.inputs.listening_since) + STOP_TIMEOUT;
        let is_cut_off = silence::cut_off(members);
        let is_awaited = members.iter().any(|member| !member.has_stopped() && !is_cut_off(member));
        // The next attempt must not start without a last save, which its agent or its grace period limits.
        let is_saving = members.iter().any(|member| member.is_saving() && !is_cut_off(member));
        if is_saving || (is_awaited && !self.is_past(deadline)) {
            return;
        }
        let dropped: Vec<_> =
            members.iter().filter(|member| !member.has_stopped() || is_cut_off(member)).collect();
        self.dropped = dropped.iter().map(|status| status.member.worker.clone()).collect();
        if cause != StopCause::Fault {
            return self.retry_or_fail(None);
        }
        let incident =
            root_cause::of_attempt(members, &dropped).filter(|incident| !self.is_counted(incident, members));
        self.retry_or_fail(incident);
        if matches!(self.inputs.restart_policy, RestartPolicy::Never) {
            self.state.stage = Stage::Failed { cause: FailureCause::NeverRestarted };
        }
    }

    /// Whether `incident` is only a later part of a failure that the elastic job has counted already.
    fn is_counted(&self, incident: &Incident, members: &[MemberStatus<'_>]) -> bool {
        let Some(run) = self.state.elastic_run() else { return false };
        let mut culprit = members.iter().filter(|status| status.member.worker == incident.worker);
        incident.is_failure() && culprit.any(|status| status.ended_by(run.last_failure_id))
    }
}
