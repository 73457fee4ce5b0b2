//! A job's phases from its start to its deletion: its deadline, its outcome and its expiry.

use std::time::Duration;

use roundel_api::{HorovodJob, Incident, Phase};
use roundel_membership::Timestamp;
use roundel_membership::machine::{AbortCause, FailureCause, Stage};

use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::render::message;
use crate::state::{Outcome, State};
use crate::text::{counted, shortened};
use crate::{clock, pod_status};

/// The kubelet keeps no more of a termination message.
const MAX_TERMINATION_MESSAGE_BYTES: usize = 4096;

fn after(start: Timestamp, seconds: Option<u32>) -> Option<Timestamp> {
    Some(start + Duration::from_secs(seconds?.into()))
}

/// Says whether the job has run out of time. As for a `batch/v1` Job, the time starts afresh when a
/// suspended job is resumed.
pub fn check_deadline(
    job: &HorovodJob,
    state: &mut State,
    now: Timestamp,
    actions: &mut Actions,
) -> Option<AbortCause> {
    if state.phase == Phase::Suspended && !job.spec.suspend {
        state.started_at = None;
    }
    let started_at = *state.started_at.get_or_insert(clock::whole_seconds(now));
    let deadline = after(started_at, job.spec.active_deadline_seconds).filter(|_| !job.spec.suspend);
    actions.is_due(deadline, now).then_some(AbortCause::DeadlineExceeded)
}

pub fn update_phase(job: &HorovodJob, state: &mut State) {
    state.phase = match state.membership.stage() {
        Stage::Complete => Phase::Complete,
        Stage::Failed { .. } => Phase::Failed,
        Stage::Running | Stage::Finishing => Phase::Running,
        _ if job.spec.suspend => Phase::Suspended,
        _ if job.spec.desired_workers() == 0 => Phase::Paused,
        _ if state.membership.has_started() => Phase::Restarting,
        _ => Phase::Pending,
    };
}

/// Words the outcome of a job that has just ended, and forgets what only a running job needs.
pub fn finish(job: &HorovodJob, state: &mut State, now: Timestamp, actions: &mut Actions) {
    let message = if let Stage::Failed { cause } = state.membership.stage() {
        // The last incident's own Event has its output already.
        let note = failure_message(job, state, cause, |incident| incident.message.clone());
        actions.emit(message::failure_reason(cause), &note);
        failure_message(job, state, cause, message::with_log_tail)
    } else {
        let note = match state.membership.members().iter().filter(|member| !member.finished).count() {
            0 => "Training finished.".into(),
            lost => format!(
                "Training finished. It lost {} after hvd.elastic.run had returned.",
                counted(lost, "worker")
            ),
        };
        actions.emit(EventReason::Completed, &note);
        note
    };
    state.outcome = Some(Outcome { at: clock::whole_seconds(now), message });
    state.gang = None;
    state.pod_group = None;
    state.rollout = None;
    state.observations.wait = None;
    state.observations.startup = None;
    state.observations.fixed_size = None;
}

fn failure_message(
    job: &HorovodJob,
    state: &State,
    cause: FailureCause,
    describe: fn(&Incident) -> String,
) -> String {
    let last = state.incidents.last().map(describe).unwrap_or_default();
    match cause {
        FailureCause::Aborted(_) => format!(
            "The job ran for longer than its activeDeadlineSeconds of {}.",
            job.spec.active_deadline_seconds.unwrap_or_default()
        ),
        FailureCause::FatalExitCode => format!("The podFailurePolicy allows no retry. {last}"),
        FailureCause::BackoffLimitExceeded | FailureCause::NeverRestarted => format!(
            "Failure {} is over the backoffLimit of {}. {last}",
            state.membership.failures(),
            job.spec.backoff_limit
        ),
    }
}

pub fn job_expiry(job: &HorovodJob, state: &State) -> Option<Timestamp> {
    after(state.outcome.as_ref()?.at, job.spec.ttl_seconds_after_finished)
}

pub fn pod_expiry(job: &HorovodJob, state: &State) -> Option<Timestamp> {
    after(state.outcome.as_ref()?.at, job.spec.pod_ttl_seconds_after_finished)
}

/// Rank 0's container ends after its job does. Returns whether its message is still to come.
pub fn collect_termination_message(state: &mut State, observed: &Observed) -> bool {
    let pod = state.membership.members().first().and_then(|first| observed.pods.get(&first.worker.0));
    let Some(pod) = pod.filter(|_| state.is_finished()) else { return false };
    let Some(ended) = pod_status::trainer(pod).and_then(|trainer| trainer.terminated.as_ref()) else {
        return true;
    };
    if let Some(message) = &ended.message {
        state.termination_message = Some(shortened(message, MAX_TERMINATION_MESSAGE_BYTES));
    }
    false
}
