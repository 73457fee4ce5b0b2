//! The job's checkpoints, from what its processes report.

use crate::event::{Event, EventType};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{CheckpointStatus, HorovodJob, HorovodJobStatus};
use roundel_membership::Attempt;

use super::report::{LONGEST_NOTE, Verdict, event, shortened};
use super::{Observed, clock};
use crate::objects::{self, CHECKPOINT_ANNOTATION};

/// The reason of the conditions and of the Event, while the store cannot be used.
pub const FAILED: &str = "CheckpointFailed";

pub fn is_failing(status: &HorovodJobStatus) -> bool {
    status.checkpoint.as_ref().is_some_and(|known| known.problem.is_some())
}

/// Whether `pod` has another folder for checkpoints than the job's spec, if the pod says which it has.
pub fn saves_elsewhere(pod: &Pod, job: &HorovodJob) -> Option<bool> {
    Some(
        *pod.annotations().get(CHECKPOINT_ANNOTATION)? != objects::checkpoint_folder(job).unwrap_or_default(),
    )
}

pub fn update(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    attempt: Attempt,
    observed: &Observed,
) -> Vec<Event> {
    let Some(location) = objects::checkpoint_folder(job) else {
        status.checkpoint = None;
        return Vec::new();
    };
    let known = status.checkpoint.take().filter(|known| known.location == location);
    let known =
        status.checkpoint.insert(known.unwrap_or(CheckpointStatus { location, ..Default::default() }));
    // What an outdated pod saves in its own folder is no checkpoint in this one.
    let is_elsewhere =
        |pod: &Pod| pod.annotations().get(CHECKPOINT_ANNOTATION).is_some_and(|own| *own != known.location);
    let reports = observed.last_report.iter().filter(|(worker, last_report)| {
        last_report.report.attempt == attempt
            && !observed.pods.get(&worker.0).is_some_and(|pod| is_elsewhere(pod))
    });
    let checkpoints: Vec<_> = reports
        .flat_map(|(_, last_report)| &last_report.report.processes)
        .map(|process| &process.checkpoints)
        .collect();
    let all = || checkpoints.iter();
    let mut events = Vec::new();

    if let Some((step, at)) =
        all().filter_map(|checkpoints| checkpoints.saved).max_by_key(|(step, at)| (*at, *step))
        && known.time.as_ref().is_none_or(|time| clock::moment(time.0) < at)
    {
        (known.step, known.time) = (Some(step.min(i64::MAX as u64)), Some(clock::micro_time(at)));
    }
    if let Some(start) = all().find(|checkpoints| {
        checkpoints.resumed.is_some() || checkpoints.damage.is_some() || checkpoints.earlier_run.is_some()
    }) && known.resumed_attempt.replace(attempt.0) != Some(attempt.0)
    {
        known.resumed_step = start.resumed.map(|step| step.min(i64::MAX as u64));
        events
            .extend(start.damage.iter().map(|damage| event(EventType::Warning, "CheckpointDamaged", damage)));
        events
            .extend(start.earlier_run.iter().map(|note| event(EventType::Warning, "EarlierRunFound", note)));
        let note = start.resumed.map(|step| format!("Resumed from the checkpoint of step {step}."));
        events.extend(note.map(|note| event(EventType::Normal, "Resumed", &note)));
    }
    if let Some(last) = all()
        .filter(|checkpoints| checkpoints.tried_at.0 > 0)
        .max_by_key(|checkpoints| (checkpoints.tried_at, &checkpoints.problem))
    {
        let problem = last.problem.as_ref().map(|problem| shortened(problem, LONGEST_NOTE));
        let new = problem.iter().filter(|_| known.problem.is_none());
        events.extend(new.map(|problem| event(EventType::Warning, FAILED, problem)));
        known.problem = problem;
    }
    events
}

/// The Checkpointed condition.
pub fn verdict(known: &CheckpointStatus) -> Verdict<'_> {
    match (&known.problem, known.step) {
        (Some(problem), _) => (false, FAILED, problem),
        (None, Some(_)) => (true, "Saved", "The last checkpoint was saved."),
        (None, None) => {
            (false, "NotSavedYet", "Nothing has been saved yet. Only the state of hvd.elastic.run is.")
        }
    }
}
