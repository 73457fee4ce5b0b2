//! All of a job's conditions.

use std::collections::BTreeMap;

use roundel_api::{Condition, Phase};
use roundel_membership::Timestamp;

use super::message;
use crate::clock;
use crate::state::{ConditionType, FixedSize, State, TrainerProtection, Transition};
use crate::text::counted;
use crate::wait::{Wait, WaitReason};

/// A condition without its type and its time.
#[derive(Clone)]
struct Finding {
    holds: bool,
    reason: String,
    message: String,
}

fn finding(holds: bool, reason: &str, message: &str) -> Finding {
    Finding { holds, reason: reason.into(), message: message.into() }
}

pub fn render(state: &State) -> Vec<Condition> {
    let condition = |(type_, Finding { holds, reason, message })| {
        let changed_at = state.observations.transitions.get(&type_).map(|transition| transition.at);
        Condition {
            type_: format!("{type_:?}"),
            status: if holds { "True" } else { "False" }.into(),
            reason,
            message,
            last_transition_time: clock::time(changed_at.or(state.started_at).unwrap_or_default()),
        }
    };
    findings(state).map(condition).collect()
}

/// When each condition of `state` last changed, which is `now` for those that differ from the record.
pub fn transitions(state: &State, now: Timestamp) -> BTreeMap<ConditionType, Transition> {
    let transition = |(type_, Finding { holds, .. })| {
        let unchanged = state.observations.transitions.get(&type_).filter(|last| last.holds == holds);
        (type_, unchanged.copied().unwrap_or(Transition { holds, at: clock::whole_seconds(now) }))
    };
    findings(state).map(transition).collect()
}

fn findings(state: &State) -> impl Iterator<Item = (ConditionType, Finding)> {
    let summary = message::summary(state);
    let ready = Finding { holds: is_ready(state), reason: summary.reason.name(), message: summary.message };
    let in_phase = |phase| (state.phase == phase).then(|| Finding { holds: true, ..ready.clone() });
    let all = [
        (ConditionType::Ready, Some(ready.clone())),
        (ConditionType::Elastic, elastic(state)),
        (ConditionType::Checkpointed, checkpointed(state)),
        (ConditionType::FixedSize, state.observations.fixed_size.map(fixed_size)),
        (ConditionType::GpuCollectives, gpu_collectives(state)),
        (ConditionType::Protected, state.observations.protection.as_ref().map(protected)),
        (ConditionType::Suspended, suspended(state)),
        (ConditionType::Complete, in_phase(Phase::Complete)),
        (ConditionType::Failed, in_phase(Phase::Failed)),
        (ConditionType::Stalled, in_phase(Phase::Failed)),
    ];
    all.into_iter().filter_map(|(type_, finding)| Some((type_, finding?)))
}

fn is_ready(state: &State) -> bool {
    let membership = &state.membership;
    // An elastic job is expected to train while some of its pods find no node.
    let is_expected = |wait: &Wait| membership.is_elastic() && wait.reason == WaitReason::Unschedulable;
    let risks_work =
        state.checkpoint_error().is_some() && !membership.members().is_empty() && !state.is_finished();
    matches!(state.phase, Phase::Running | Phase::Complete | Phase::Paused | Phase::Suspended)
        && state.observations.wait.as_ref().is_none_or(is_expected)
        && state.observations.rollout_note.is_none()
        && !membership.is_below_minimum()
        && !risks_work
}

fn elastic(state: &State) -> Option<Finding> {
    state.membership.is_elastic().then(|| {
        if state.membership.is_in_elastic_run() {
            finding(true, "InElasticRun", "Workers can come and go without a restart.")
        } else {
            finding(
                false,
                "NotInElasticRun",
                "The script has not called hvd.elastic.run, so a resize or a lost worker restarts it.",
            )
        }
    })
}

fn checkpointed(state: &State) -> Option<Finding> {
    let status = &state.checkpoints.as_ref()?.status;
    Some(match (&status.problem, status.step) {
        (Some(problem), _) => finding(false, "CheckpointFailed", problem),
        (None, Some(_)) => finding(true, "Saved", "The last checkpoint was saved."),
        (None, None) => finding(
            false,
            "NotSavedYet",
            "Nothing has been saved yet. Only the state of hvd.elastic.run or of a protected trainer is.",
        ),
    })
}

fn fixed_size(size: FixedSize) -> Finding {
    finding(
        true,
        if size.ignores_resize() { "ResizeIgnored" } else { "QueuedByKueue" },
        &fixed_size_message(size),
    )
}

pub fn fixed_size_message(size: FixedSize) -> String {
    let keeps = format!("Under Kueue the job keeps its {}.", counted(size.kept as usize, "worker"));
    if size.ignores_resize() {
        format!("{keeps} To run with {}, suspend it and resume it.", size.desired)
    } else {
        keeps
    }
}

fn gpu_collectives(state: &State) -> Option<Finding> {
    Some(finding(
        false,
        "HostMemoryFallback",
        &gpu_fallback_message(state.observations.gpu_fallback.as_ref()?),
    ))
}

pub fn gpu_fallback_message(cause: &str) -> String {
    format!("GPU tensors go through host memory and not through NCCL, which is much slower: {cause}")
}

fn protected(protection: &TrainerProtection) -> Finding {
    match protection {
        TrainerProtection::Active { sizes } => finding(
            true,
            "TakingSnapshots",
            &format!("The trainer keeps its work through restarts. {}", message::usable_sizes(sizes)),
        ),
        TrainerProtection::Refused { obstacle } => {
            finding(false, "Unprotected", &unprotected_message(obstacle))
        }
    }
}

pub fn unprotected_message(obstacle: &str) -> String {
    format!("A restart takes the trainer back to its own last checkpoint, or to the top, because {obstacle}")
}

/// The condition appears once the job has been suspended, as that of a `batch/v1` Job does.
fn suspended(state: &State) -> Option<Finding> {
    if state.phase == Phase::Suspended {
        return Some(finding(true, "JobSuspended", "The job is suspended."));
    }
    let was_suspended = state.observations.transitions.contains_key(&ConditionType::Suspended);
    was_suspended.then(|| finding(false, "JobResumed", "The job is no longer suspended."))
}
