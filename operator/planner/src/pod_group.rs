//! Gang scheduling with the site's scheduler: when a job's pod group is formed, and when it ends.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, HorovodJobStatus, PodGroup, Scheduler, Scheduling};
use roundel_membership::Timestamp;
use roundel_membership::machine::MembershipState;

use super::diagnosis::Obstacle;
use super::report::counted;
use super::{Observed, pod_state};
use crate::JobKey;
use crate::objects::{self, Blueprint, Companion};
use crate::rejection::Problem;
use crate::schedulers::{self, Gang, SiteScheduler, kueue};

/// A group lasts for as long as its pods are made from one spec, and any are wanted.
pub fn advance(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    ledger: &MembershipState,
    blueprint: Option<&Blueprint>,
    assigned_queue: Option<&str>,
    observed: &Observed,
) {
    let (scheduler, size) = (job.spec.scheduler(), job.spec.wanted_workers());
    if size == 0 || ledger.stage().is_final() {
        status.pod_group = None;
        return;
    }
    let Some(blueprint) = blueprint else { return };
    // A new group waits in the queue again, which is worth it only if no state is lost.
    if ledger.members().is_empty() && stuck_at(status, observed).is_some_and(|at| at <= observed.now) {
        status.pod_group = None;
        status.pods.clear();
    }
    let kept = status.pod_group.take().filter(|group| group.blueprint == blueprint.hash);
    status.pod_group = kept.or_else(|| {
        let name = format!("{}-{}", objects::unique_name(&JobKey::of(job)), status.pod_generation + 1);
        (scheduler != Scheduler::Default).then(|| PodGroup {
            scheduler,
            name,
            size,
            blueprint: blueprint.hash.clone(),
            assigned_queue: assigned_queue.map(String::from),
        })
    });
}

/// The queue of a job whose pods Kueue takes although the job does not ask for it, as in a namespace with a
/// LocalQueue named `default`. One by one, two jobs could each be admitted in part.
pub fn assigned_queue(job: &HorovodJob, ledger: &MembershipState, observed: &Observed) -> Option<String> {
    let status = job.status.as_ref().filter(|_| job.spec.scheduler() == Scheduler::Default)?;
    if let Some(known) = status.pod_group.as_ref().and_then(|group| group.assigned_queue.as_deref()) {
        return Some(
            job.spec.template["metadata"]["labels"][kueue::QUEUE_LABEL].as_str().unwrap_or(known).into(),
        );
    }
    // To form a group replaces the pods, so a job that runs is left as it is.
    let roll = status.pods.iter().filter(|_| ledger.members().is_empty());
    roll.filter_map(|entry| observed.pods.get(&entry.name))
        .find_map(|pod| kueue::queue_of_lone_pod(pod).cloned())
}

/// The queue in Kueue's label on a job that names no scheduler.
pub fn labelled_queue(job: &HorovodJob) -> Option<&str> {
    let named = job.spec.scheduling.as_ref().and_then(|scheduling| scheduling.scheduler);
    job.labels()
        .get(kueue::QUEUE_LABEL)
        .map(String::as_str)
        .filter(|queue| named.is_none() && !queue.is_empty())
}

/// The job with Kueue as its scheduler, if there is a `queue`.
pub fn in_queue<'a>(job: &'a HorovodJob, queue: Option<&str>) -> Cow<'a, HorovodJob> {
    let mut labelled = Cow::Borrowed(job);
    if let Some(queue) = queue {
        labelled.to_mut().spec.scheduling = Some(Scheduling {
            scheduler: Some(Scheduler::Kueue),
            queue: Some(queue.into()),
            placement_timeout_seconds: job.spec.placement_timeout_seconds(),
            topology_key: job.spec.scheduling.as_ref().and_then(|scheduling| scheduling.topology_key.clone()),
        });
    }
    labelled
}

fn under_kueue(status: &HorovodJobStatus) -> Option<&PodGroup> {
    status.pod_group.as_ref().filter(|group| group.scheduler == Scheduler::Kueue)
}

/// The job as it is run, which under Kueue is at the size of its group.
pub fn as_admitted<'a>(job: &'a HorovodJob, status: &HorovodJobStatus) -> Cow<'a, HorovodJob> {
    let mut job = Cow::Borrowed(job);
    if let Some(&PodGroup { size, .. }) =
        under_kueue(status).filter(|group| ![0, group.size].contains(&job.spec.wanted_workers()))
    {
        let spec = &mut job.to_mut().spec;
        (spec.replicas, spec.max_replicas) = (size, Some(size));
        spec.min_replicas = spec.min_replicas.map(|least| least.min(size));
    }
    job
}

/// The reason and the message of the FixedSize condition.
pub fn fixed_size(asked: &HorovodJob, status: &HorovodJobStatus) -> Option<(&'static str, String)> {
    let (size, wanted) = (under_kueue(status)?.size, asked.spec.wanted_workers());
    let keeps = format!("Under Kueue the job keeps its {}.", counted(size as usize, "worker"));
    Some(if size == wanted {
        ("QueuedByKueue", keeps)
    } else {
        ("ResizeIgnored", format!("{keeps} To run with {wanted}, suspend it and resume it."))
    })
}

/// The pods that fill a place in Kueue's group. It would delete one that came on top of them.
fn counted_by_kueue<'a>(
    status: &'a HorovodJobStatus,
    observed: &'a Observed,
) -> impl Iterator<Item = &'a Pod> {
    let pods = under_kueue(status).into_iter().flat_map(|group| {
        observed.pods.values().map(|pod| &**pod).filter(|pod| kueue::group_of(pod) == Some(&group.name))
    });
    pods.filter(|pod| {
        pod_state::phase(pod) != "Failed"
            && (pod.metadata.deletion_timestamp.is_none() || pod_state::node(pod).is_some())
    })
}

/// When a pod that will not go makes Kueue's group useless.
pub fn stuck_at(status: &HorovodJobStatus, observed: &Observed) -> Option<Timestamp> {
    counted_by_kueue(status, observed).filter_map(pod_state::stuck_at).min()
}

/// How many more pods may be created.
pub fn room(status: &HorovodJobStatus, observed: &Observed) -> usize {
    let taken = counted_by_kueue(status, observed).count();
    under_kueue(status).map_or(usize::MAX, |group| (group.size as usize).saturating_sub(taken))
}

/// Each pod of a group that Kueue must be told is over.
pub fn to_close(status: &HorovodJobStatus, observed: &Observed) -> Vec<String> {
    let current = status.pod_group.as_ref().map(|group| group.name.as_str());
    // A pod of a later generation means that this status is stale.
    let is_known = |pod: &Pod| objects::pod_generation(&pod.name_any()) <= Some(status.pod_generation);
    let open = observed.pods.values().filter(|pod| kueue::is_open(pod) && kueue::group_of(pod) != current);
    open.filter(|pod| is_known(pod)).map(|pod| pod.name_any()).collect()
}

/// The Workloads of earlier groups that have only Terminating pods left, each with when to delete it. Kueue
/// keeps a group's quota until all its pods have ended, which one on a dead node never does.
pub fn lingering_workloads(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    observed: &Observed,
) -> Vec<(Companion, Timestamp)> {
    let current = status.pod_group.as_ref().map(|group| group.name.as_str());
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in observed.pods.values().filter(|pod| !pod_state::has_ended(pod)) {
        if let Some(group) = kueue::own_group_of(pod).filter(|group| Some(*group) != current) {
            groups.entry(group).or_default().push(pod);
        }
    }
    let lingering = groups.into_iter().filter_map(|(group, pods)| {
        // Kueue deletes the pods of a deleted Workload, so none may still be needed.
        let stuck_at: Option<Vec<_>> = pods.into_iter().map(|pod| pod_state::stuck_at(pod)).collect();
        Some((Companion::new(job, kueue::Kueue.kind(), group.into(), None), stuck_at?.into_iter().min()?))
    });
    lingering.collect()
}

pub fn companion(job: &HorovodJob, group: &PodGroup) -> Option<Companion> {
    let scheduler = schedulers::find(group.scheduler)?;
    Some(Companion::new(
        job,
        scheduler.kind(),
        group.name.clone(),
        scheduler.group_spec(&Gang { job, group }),
    ))
}

pub fn obstacle(job: &HorovodJob, status: &HorovodJobStatus, observed: &Observed) -> Option<Obstacle> {
    let group = status.pod_group.as_ref()?;
    let is_gated = |pod: &Pod| pod_state::gates(pod).any(|gate| gate == kueue::GATE);
    let (reason, message) = match &observed.group_problem {
        Some(Problem::NotInstalled(crd)) => (
            "SchedulerNotInstalled",
            format!(
                "The cluster lacks the CRD {crd}. Install that scheduler, or change spec.scheduling.scheduler."
            ),
        ),
        Some(Problem::Rejected(cause)) => {
            ("PodGroupRejected", format!("The API server rejected the pod group: {cause}"))
        }
        None if let Some(going) =
            counted_by_kueue(status, observed).find(|pod| pod.metadata.deletion_timestamp.is_some()) =>
        {
            (
                "Unschedulable",
                format!("Kueue takes no replacement for pod {} until that has ended.", going.name_any()),
            )
        }
        None if counted_by_kueue(status, observed).any(is_gated) => (
            "WaitingForQueue",
            format!(
                "Waiting for Kueue's queue {}. `kubectl describe workload {}` says why.",
                job.spec.queue().unwrap_or_default(),
                group.name
            ),
        ),
        None => return None,
    };
    Some(Obstacle::new(reason, message))
}
