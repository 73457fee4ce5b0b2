//! Says in a few sentences what a job is doing, what it waits for, or how it has ended.

use roundel_api::{Incident, IncidentReason, Phase};
use roundel_membership::machine::{FailureCause, Stage, StopCause};

use crate::clock;
use crate::event::EventReason;
use crate::state::{Startup, State, TrainerProtection, WorkerCounts};
use crate::text::counted;
use crate::wait::WaitReason;

/// The reason of the Ready condition. Each name is public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadyReason {
    WaitingForWorkers,
    BackingOff,
    Training,
    ReplacingWorkers,
    TooFewWorkers,
    CheckpointFailed,
    Finishing,
    Stopping,
    Suspended,
    Paused,
    Wait(WaitReason),
    /// The job has ended, for the reason of its last Event.
    Ended(EventReason),
}

impl ReadyReason {
    pub fn name(self) -> String {
        match self {
            Self::Wait(reason) => format!("{reason:?}"),
            Self::Ended(reason) => reason.to_string(),
            plain => format!("{plain:?}"),
        }
    }
}

pub struct Summary {
    pub reason: ReadyReason,
    pub message: String,
}

/// The reason and the message of the Ready condition. The message is the status's too.
pub fn summary(state: &State) -> Summary {
    let observations = &state.observations;
    let Summary { mut reason, mut message } = match &observations.wait {
        Some(wait) => Summary {
            reason: ReadyReason::Wait(wait.reason),
            message: wait.message.clone() + &failed_joins(state),
        },
        None => activity(state),
    };
    if let Some(note) = &observations.rollout_note {
        message = format!("{note} {message}");
        if reason == ReadyReason::Training {
            reason = ReadyReason::ReplacingWorkers;
        }
    }
    if let Some(holdup) = &observations.holdup {
        message = format!("{message} {}", holdup.message);
    }
    Summary { reason, message }
}

/// What the job is doing, apart from anything that is in its way.
pub fn activity(state: &State) -> Summary {
    let membership = &state.membership;
    let workers = counted(membership.members().len(), "worker");
    let store_error = state.checkpoint_error().map(|error| format!(" {error}")).unwrap_or_default();
    let ended = |reason| {
        (
            ReadyReason::Ended(reason),
            state.outcome.as_ref().map(|end| end.message.clone()).unwrap_or_default(),
        )
    };
    let (reason, message) = match membership.stage() {
        Stage::Complete => ended(EventReason::Completed),
        Stage::Failed { cause } => ended(failure_reason(cause)),
        Stage::Running if membership.is_below_minimum() => (
            ReadyReason::TooFewWorkers,
            format!("Waiting with {workers}, which is under minReplicas. The state is kept."),
        ),
        Stage::Running => (
            if state.checkpoint_error().is_some() {
                ReadyReason::CheckpointFailed
            } else {
                ReadyReason::Training
            },
            format!(
                "Training with {} on {workers}, attempt {}.{store_error}{}{}",
                counted(membership.world_size(), "rank"),
                membership.attempt(),
                unused_workers(state),
                failed_joins(state)
            ),
        ),
        Stage::Finishing => {
            (ReadyReason::Finishing, format!("A rank has finished. Waiting for the others.{store_error}"))
        }
        Stage::Stopping { .. } if state.checkpoint_error().is_some() => (
            ReadyReason::CheckpointFailed,
            format!("Stopping all ranks. Rank 0 stays for as long as it tries to save.{store_error}"),
        ),
        _ if state.phase == Phase::Suspended => (ReadyReason::Suspended, "The job is suspended.".into()),
        _ if state.phase == Phase::Paused => {
            (ReadyReason::Paused, "The job is paused, because replicas is 0.".into())
        }
        Stage::Stopping { cause, .. } => {
            let why = match cause {
                StopCause::Fault => "one has failed or was lost",
                StopCause::Resize => "the spec has changed",
                StopCause::Stall => "they have stalled",
            };
            (ReadyReason::Stopping, format!("Stopping all ranks, because {why}."))
        }
        Stage::WaitingForWorkers { .. } => startup(state),
    };
    Summary { reason, message }
}

pub fn failure_reason(cause: FailureCause) -> EventReason {
    match cause {
        FailureCause::BackoffLimitExceeded | FailureCause::NeverRestarted => {
            EventReason::BackoffLimitExceeded
        }
        FailureCause::FatalExitCode => EventReason::PodFailurePolicy,
        // The operator aborts a job for no other cause.
        FailureCause::Aborted(_) => EventReason::DeadlineExceeded,
    }
}

fn startup(state: &State) -> (ReadyReason, String) {
    let WorkerCounts { ready, desired, .. } = state.observations.workers;
    let hint = match &state.observations.startup {
        Some(Startup::BackingOff { until }) => {
            let cause = state.incidents.last().map(with_log_tail).unwrap_or_default();
            return (ReadyReason::BackingOff, format!("Trying again at {}. {cause}", clock::time(*until).0));
        }
        // Some delays, such as a volume that will not mount, show only in a pod's Events.
        Some(Startup::PodPending { pod }) => {
            format!(" `kubectl describe pod {pod}` shows one that is still starting.")
        }
        None => String::new(),
    };
    (
        ReadyReason::WaitingForWorkers,
        format!("{ready} of {desired} workers are ready.{}{hint}", unused_workers(state)),
    )
}

pub fn usable_sizes(sizes: &[u32]) -> String {
    let sizes: Vec<_> = sizes.iter().map(u32::to_string).collect();
    format!("Its global batch stays the same only at these numbers of ranks: {}.", sizes.join(", "))
}

/// Why workers that are ready do not train, if a protected trainer cannot use them.
fn unused_workers(state: &State) -> String {
    let unused = (state.observations.workers.ready as usize).saturating_sub(state.membership.members().len());
    match &state.observations.protection {
        Some(TrainerProtection::Active { sizes }) if unused > 0 => {
            format!(" The trainer leaves {} waiting. {}", counted(unused, "worker"), usable_sizes(sizes))
        }
        _ => String::new(),
    }
}

/// Why a job that trains does not get the workers that it desires, if that is so.
fn failed_joins(state: &State) -> String {
    let times = state.membership.failed_joins() as usize;
    let is_of_newcomer =
        |incident: &&Incident| incident.reason == IncidentReason::JoinFailed || incident.rank.is_none();
    match (state.incidents.iter().rfind(is_of_newcomer), state.membership.backoff_until()) {
        (Some(last), Some(until)) if times > 0 => format!(
            " New workers have failed to join {}, and are not started again before {}. {}",
            counted(times, "time"),
            clock::time(until).0,
            with_log_tail(last)
        ),
        _ => String::new(),
    }
}

pub fn with_log_tail(incident: &Incident) -> String {
    match incident.last_lines.as_str() {
        "" => incident.message.clone(),
        lines => format!("{} Its last lines:\n{lines}", incident.message),
    }
}
