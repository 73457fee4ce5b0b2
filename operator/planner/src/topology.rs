//! Frees a job with a `topologyKey` from a zone that has died. The scheduler counts a Terminating pod like
//! any other, so one that never ends would hold all later pods to its zone.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, Scheduler};
use roundel_membership::Timestamp;
use roundel_membership::machine::MembershipState;

use super::{Observed, pod_state};

/// The pods that pin the job to where they were, each with when it is to lose the job's label.
pub fn anchors(job: &HorovodJob, ledger: &MembershipState, observed: &Observed) -> Vec<(String, Timestamp)> {
    let is_packed = job.spec.scheduling.as_ref().is_some_and(|scheduling| scheduling.topology_key.is_some());
    // The operator no longer sees a pod without the label, and Kueue's quota depends on seeing it.
    if !is_packed || job.spec.scheduler() == Scheduler::Kueue {
        return Vec::new();
    }
    let is_member = |pod: &Pod| ledger.everyone().any(|member| member.worker.0 == pod.name_any());
    let going = observed.pods.values().filter(|pod| !pod_state::has_ended(pod));
    let going = going.filter_map(|pod| Some((pod, pod_state::stuck_at(pod)?)));
    going.filter(|(pod, _)| !is_member(pod)).map(|(pod, due)| (pod.name_any(), due)).collect()
}
