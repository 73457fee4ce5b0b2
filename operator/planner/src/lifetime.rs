//! A job's deadline, and what becomes of it and its pods after its end.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use roundel_api::{HorovodJob, HorovodJobStatus, Phase};
use roundel_membership::Timestamp;

use super::{Observed, clock, pod_state};

/// The kubelet keeps no more of a termination message.
const LONGEST_MESSAGE: usize = 4096;

fn after(time: Option<&Time>, seconds: Option<u32>) -> Option<Timestamp> {
    Some(clock::moment(time?.0) + Duration::from_secs(seconds?.into()))
}

/// As for a `batch/v1` Job, the time starts afresh when a suspended job is resumed.
pub fn start_clock(job: &HorovodJob, status: &mut HorovodJobStatus, now: Timestamp) {
    if status.start_time.is_none() || (status.phase == Phase::Suspended && !job.spec.suspend) {
        status.start_time = Some(clock::time(now));
    }
}

pub fn deadline(job: &HorovodJob, status: &HorovodJobStatus) -> Option<Timestamp> {
    let is_timed = status.completion_time.is_none() && !job.spec.suspend;
    after(status.start_time.as_ref(), job.spec.active_deadline_seconds).filter(|_| is_timed)
}

pub fn job_expiry(job: &HorovodJob, status: &HorovodJobStatus) -> Option<Timestamp> {
    after(status.completion_time.as_ref(), job.spec.ttl_seconds_after_finished)
}

pub fn pod_expiry(job: &HorovodJob, status: &HorovodJobStatus) -> Option<Timestamp> {
    after(status.completion_time.as_ref(), job.spec.pod_ttl_seconds_after_finished)
}

/// Rank 0's container ends after its job does. Returns whether its message is still to come.
pub fn collect_message(status: &mut HorovodJobStatus, observed: &Observed) -> bool {
    let member =
        status.rendezvous.iter().flat_map(|rendezvous| &rendezvous.members).map(|member| &member.pod).next();
    let pod = member.filter(|_| status.completion_time.is_some()).and_then(|name| observed.pods.get(name));
    let Some(trainer) = pod.and_then(|pod| pod_state::trainer(pod)) else { return pod.is_some() };
    if let Some(message) = trainer.terminated.as_ref().and_then(|ended| ended.message.as_ref()) {
        status.termination_message = Some(super::report::shortened(message, LONGEST_MESSAGE));
    }
    trainer.terminated.is_none()
}
