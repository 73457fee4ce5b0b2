//! What an incident costs its job: a retry, a back-off, or nothing.

use std::time::Duration;

use super::incident::{Cause, Incident};
use super::inputs::{FailureAction, Inputs, RestartPolicy, WorkerHealth};
use super::loss::Loss;
use super::state::{FailedJoins, FailureCause, Setbacks, Stage, Termination};
use super::transition::Transition;

/// The first back-off of every kind.
pub const MIN_BACKOFF: Duration = Duration::from_secs(1);
/// No back-off is longer.
pub const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// A failure no longer counts once the job has kept this much more work.
const FAILURES_EXPIRE_AFTER: Duration = Duration::from_secs(600);
/// Failures before this many expire together with the oldest that is tracked.
const MAX_TRACKED_FAILURES: usize = 32;
/// A job that has run for this long since its last back-off is not in a loop.
const STABLE_AFTER: Duration = Duration::from_secs(600);

/// A back-off: `first`, doubled so many `times`, up to `max`.
pub fn doubled(first: Duration, times: u32, max: Duration) -> Duration {
    max.min(first.saturating_mul(2_u32.saturating_pow(times)))
}

impl Transition<'_> {
    /// Ends the attempt. The job waits for the next, unless `incident` fails it.
    pub(super) fn retry_or_fail(&mut self, incident: Option<Incident>) {
        self.state.stage = Stage::WaitingForWorkers { enough_since: None };
        if let Some(incident) = incident {
            self.record(incident);
        }
        self.state.end_attempt();
    }

    /// Counts `incident`, sets the back-off that follows it, and fails the job if that is due. The
    /// incident of a worker that is still terminating waits until its cause is known.
    pub(super) fn record(&mut self, incident: Incident) {
        if incident.cause == Cause::Loss(Loss::Signalled)
            && self
                .inputs
                .workers
                .iter()
                .any(|worker| worker.id == incident.worker && worker.health == WorkerHealth::Terminating)
        {
            let Incident { worker, rank, .. } = incident;
            return self.state.terminations.push(Termination { worker, rank, since: self.inputs.now });
        }
        let backoff = self.count(&incident);
        if !backoff.is_zero() {
            self.state.backoff_until = self.state.backoff_until.max(Some(self.inputs.now + backoff));
        }
        self.incidents.push(incident);
    }

    /// `first`, doubled so many `times`, up to what the restart policy allows.
    pub(super) fn backoff(&self, first: Duration, times: u32) -> Duration {
        let max = match self.inputs.restart_policy {
            RestartPolicy::OnFailure { .. } => MAX_BACKOFF,
            RestartPolicy::Never => MIN_BACKOFF,
            RestartPolicy::Always => Duration::ZERO,
        };
        doubled(first, times, max)
    }

    /// Returns the back-off that `incident` earns, as the other `count_` methods do.
    fn count(&mut self, incident: &Incident) -> Duration {
        let adapts = self.state.is_adapting();
        let had_joined = incident.rank.is_some();
        match &incident.cause {
            Cause::Failure(exit) => match self.action_on(exit.code) {
                FailureAction::Ignore if adapts && had_joined => MIN_BACKOFF,
                FailureAction::Ignore if adapts => self.count_failed_join(),
                FailureAction::Ignore => self.count_setback(0),
                action => self.count_failure(action),
            },
            Cause::Stall(_) | Cause::ResetLoop(_) => self.count_failure(FailureAction::Count),
            Cause::JoinFailure(_) => self.count_failed_join(),
            Cause::Loss(_) if adapts && had_joined => Duration::ZERO,
            Cause::Loss(_) if adapts => self.count_failed_join(),
            // A member's replacement is asked for at once, the first time.
            Cause::Loss(_) => self.count_setback(had_joined.into()),
        }
    }

    fn action_on(&self, exit_code: i32) -> FailureAction {
        match self.inputs.restart_policy {
            RestartPolicy::OnFailure { action_on, .. } => action_on(exit_code),
            RestartPolicy::Never | RestartPolicy::Always => FailureAction::Ignore,
        }
    }

    /// The first `free` setbacks in a row earn no back-off.
    fn count_setback(&mut self, free: u32) -> Duration {
        let Inputs { now, kept_work, .. } = *self.inputs;
        // One cause can take many workers, and those that go during the back-off do not lengthen it.
        if self.state.setbacks.is_some_and(|last| now < last.until) {
            return Duration::ZERO;
        }
        let recent = self.state.setbacks.filter(|last| now < last.until + STABLE_AFTER);
        let earlier = recent.filter(|last| kept_work <= last.kept_work).map_or(0, |last| last.count);
        let backoff =
            earlier.checked_sub(free).map_or(Duration::ZERO, |times| self.backoff(MIN_BACKOFF, times));
        self.state.setbacks = Some(Setbacks {
            count: earlier + 1,
            until: now + backoff,
            kept_work: recent.map_or(kept_work, |last| last.kept_work.max(kept_work)),
        });
        backoff
    }

    fn count_failure(&mut self, action: FailureAction) -> Duration {
        let failures = &mut self.state.failures;
        // Work that is done again after a restart is no progress, so an entry is never below an earlier one.
        let kept_work = &mut failures.kept_work;
        kept_work.push(kept_work.last().copied().unwrap_or_default().max(self.inputs.kept_work));
        kept_work.drain(..kept_work.len().saturating_sub(MAX_TRACKED_FAILURES));
        let earlier = failures.counted;
        failures.counted += 1;
        let may_retry = match self.inputs.restart_policy {
            RestartPolicy::OnFailure { backoff_limit, .. } => earlier < backoff_limit,
            RestartPolicy::Never => false,
            RestartPolicy::Always => true,
        };
        if action == FailureAction::FailJob {
            self.state.stage = Stage::Failed { cause: FailureCause::FatalExitCode };
        } else if !may_retry {
            self.state.stage = Stage::Failed { cause: FailureCause::BackoffLimitExceeded };
        }
        self.backoff(MIN_BACKOFF, earlier)
    }

    /// Newcomers that fail during a back-off were started before it, so they do not lengthen it.
    fn count_failed_join(&mut self) -> Duration {
        let earlier = self.state.failed_joins();
        if earlier > 0 && self.state.backoff_until.is_some_and(|until| self.inputs.now < until) {
            return Duration::ZERO;
        }
        self.state.failed_joins = Some(FailedJoins { count: earlier + 1, revision: self.state.revision });
        self.backoff(MIN_BACKOFF, earlier)
    }

    /// Forgets the failures that the job has got well past.
    pub(super) fn expire_failures(&mut self) {
        let failures = &mut self.state.failures;
        let tracked = failures.kept_work.len();
        failures.kept_work.retain(|then| self.inputs.kept_work < *then + FAILURES_EXPIRE_AFTER);
        if failures.kept_work.len() < tracked {
            let left = failures.counted.min(failures.kept_work.len() as u32);
            failures.expired += failures.counted - left;
            failures.counted = left;
        }
    }
}
