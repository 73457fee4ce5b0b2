//! Follows the job's checkpoints, from what its processes report.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{CheckpointStatus, HorovodJob};
use roundel_membership::{Attempt, CheckpointReport};

use crate::actions::Actions;
use crate::clock;
use crate::event::EventReason;
use crate::objects::{self, CHECKPOINT_ANNOTATION};
use crate::observed::Observed;
use crate::state::{Checkpoints, State};
use crate::text::{MAX_NOTE_BYTES, shortened};

/// The API server takes no larger number.
const MAX_STEP: u64 = i64::MAX as u64;

/// Whether `pod` has another folder for checkpoints than the job's spec, if the pod says which it has.
pub fn saves_elsewhere(pod: &Pod, job: &HorovodJob) -> Option<bool> {
    Some(
        *pod.annotations().get(CHECKPOINT_ANNOTATION)? != objects::checkpoint_folder(job).unwrap_or_default(),
    )
}

pub fn update(job: &HorovodJob, state: &mut State, observed: &Observed, actions: &mut Actions) {
    let Some(location) = objects::checkpoint_folder(job) else {
        state.checkpoints = None;
        return;
    };
    let attempt = state.membership.attempt();
    let reports = reports(&location, attempt, observed);
    state.checkpoints.take_if(|known| known.status.location != location);
    let known = state.checkpoints.get_or_insert(Checkpoints {
        status: CheckpointStatus { location, ..CheckpointStatus::default() },
        resumed_attempt: None,
    });
    note_last_save(&mut known.status, &reports);
    note_resumption(known, attempt, &reports, actions);
    note_store_error(&mut known.status, &reports, actions);
}

/// What an outdated pod saves in its own folder is no checkpoint at `location`.
fn reports<'a>(location: &str, attempt: Attempt, observed: &'a Observed) -> Vec<&'a CheckpointReport> {
    let is_elsewhere =
        |pod: &Pod| pod.annotations().get(CHECKPOINT_ANNOTATION).is_some_and(|own| own != location);
    let current = observed.last_report.iter().filter(|(worker, last_report)| {
        last_report.report.attempt == attempt
            && !observed.pods.get(&worker.0).is_some_and(|pod| is_elsewhere(pod))
    });
    current
        .flat_map(|(_, last_report)| &last_report.report.processes)
        .map(|process| &process.checkpoints)
        .collect()
}

fn note_last_save(status: &mut CheckpointStatus, reports: &[&CheckpointReport]) {
    if let Some((step, at)) =
        reports.iter().filter_map(|report| report.saved).max_by_key(|(step, at)| (*at, *step))
        && status.time.as_ref().is_none_or(|time| clock::from_kubernetes(time.0) < at)
    {
        status.step = Some(step.min(MAX_STEP));
        status.time = Some(clock::micro_time(at));
    }
}

/// Each attempt gets its Events once.
fn note_resumption(
    known: &mut Checkpoints,
    attempt: Attempt,
    reports: &[&CheckpointReport],
    actions: &mut Actions,
) {
    let start = reports
        .iter()
        .find(|report| report.resumed.is_some() || report.damage.is_some() || report.earlier_run.is_some());
    let Some(start) = start.filter(|_| known.resumed_attempt != Some(attempt)) else { return };
    known.resumed_attempt = Some(attempt);
    known.status.resumed_step = start.resumed.map(|step| step.min(MAX_STEP));
    if let Some(damage) = &start.damage {
        actions.emit(EventReason::CheckpointDamaged, damage);
    }
    if let Some(note) = &start.earlier_run {
        actions.emit(EventReason::EarlierRunFound, note);
    }
    if let Some(step) = start.resumed {
        actions.emit(EventReason::Resumed, &format!("Resumed from the checkpoint of step {step}."));
    }
}

fn note_store_error(status: &mut CheckpointStatus, reports: &[&CheckpointReport], actions: &mut Actions) {
    let tried = reports.iter().filter(|report| report.tried_at.0 > 0);
    let Some(last) = tried.max_by_key(|report| (report.tried_at, &report.problem)) else { return };
    if let (Some(problem), None) = (&last.problem, &status.problem) {
        actions.emit(EventReason::CheckpointFailed, problem);
    }
    status.problem = last.problem.as_ref().map(|problem| shortened(problem, MAX_NOTE_BYTES));
}
