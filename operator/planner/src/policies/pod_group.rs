//! Gang scheduling with the site's scheduler: when a job's pod group is formed, and when it ends.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, Scheduler, Scheduling};
use roundel_membership::Timestamp;

use super::pod_list;
use crate::actions::Actions;
use crate::event::EventReason;
use crate::job_key::JobKey;
use crate::objects::{self, OwnedResource, PodTemplate};
use crate::observed::{ApplyError, Observed};
use crate::pod_status;
use crate::render::conditions;
use crate::schedulers::{self, GroupedJob, SiteScheduler, kueue};
use crate::state::{FixedSize, PodGroup, State};
use crate::wait::{Wait, WaitReason};

/// A group lasts for as long as its pods are made from one template, and any are desired.
pub fn advance(
    job: &HorovodJob,
    state: &mut State,
    template: Option<&PodTemplate>,
    assigned_queue: Option<String>,
    observed: &Observed,
) {
    let size = job.spec.desired_workers();
    if size == 0 {
        state.pod_group = None;
        return;
    }
    let Some(template) = template else { return };
    // A new group waits in the queue again, which is worth it only if no state is lost.
    if state.membership.members().is_empty() && stuck_at(state, observed).is_some_and(|at| at <= observed.now)
    {
        state.pod_group = None;
        pod_list::give_up_all(state);
    }
    state.pod_group.take_if(|group| group.template_hash != template.hash);
    let scheduler = job.spec.scheduler();
    if state.pod_group.is_none() && scheduler != Scheduler::Default {
        let name = format!("{}-{}", objects::unique_name(&JobKey::of(job)), state.pod_generation + 1);
        state.pod_group =
            Some(PodGroup { scheduler, name, size, template_hash: template.hash.clone(), assigned_queue });
    }
}

/// Asks for the job's group to exist, if it has one.
pub fn request(job: &HorovodJob, state: &State, observed: &Observed, actions: &mut Actions) {
    let placed = observed.existing(&state.pods).filter(|pod| pod_status::node(pod).is_some()).count();
    actions.pod_group = resource(job, state);
    actions.renew_pod_group = state.pod_group.is_some() && placed < state.pods.len();
    actions.wake_by(stuck_at(state, observed), observed.now);
}

/// Makes the pods of `template` members of the job's group, if it has one.
pub fn enrol(template: PodTemplate, job: &HorovodJob, state: &State) -> PodTemplate {
    match grouped(job, state) {
        Some((scheduler, grouped)) => template.edited(|pod| scheduler.enrol(pod, &grouped)),
        None => template,
    }
}

/// Ends the groups that the job no longer has.
pub fn clean_up(job: &HorovodJob, stored: &State, state: &State, observed: &Observed, actions: &mut Actions) {
    if stored.pod_group != state.pod_group {
        actions.ended_pod_group = resource(job, stored).filter(|ended| ended.object.is_some());
    }
    let current = state.pod_group.as_ref().map(|group| group.name.as_str());
    // A pod of a later generation means that this state is stale.
    let is_known = |pod: &Pod| objects::pod_generation(&pod.name_any()) <= Some(state.pod_generation);
    let open =
        observed.pods.values().filter(|pod| kueue::is_in_open_group(pod) && kueue::group_of(pod) != current);
    actions.close = open.filter(|pod| is_known(pod)).map(|pod| pod.name_any()).collect();
    delete_dead_workloads(job, current, observed, actions);
}

/// Deletes the Workloads of earlier groups that have only stuck pods left. Kueue keeps a group's quota
/// until all its pods have ended, which one on a dead node never does.
fn delete_dead_workloads(
    job: &HorovodJob,
    current: Option<&str>,
    observed: &Observed,
    actions: &mut Actions,
) {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for pod in observed.pods.values().filter(|pod| !pod_status::has_ended(pod)) {
        if let Some(group) = kueue::own_group_of(pod).filter(|group| Some(*group) != current) {
            groups.entry(group).or_default().push(pod_status::stuck_at(pod));
        }
    }
    for (group, stuck_at) in groups {
        // Kueue deletes the pods of a deleted Workload, so all must be Terminating already.
        if !stuck_at.contains(&None) && actions.is_due(stuck_at.into_iter().flatten().min(), observed.now) {
            actions.dead_workloads.push(OwnedResource::new(job, kueue::Kueue.kind(), group.into(), None));
        }
    }
}

fn grouped<'a>(
    job: &'a HorovodJob,
    state: &'a State,
) -> Option<(&'static dyn SiteScheduler, GroupedJob<'a>)> {
    let group = state.pod_group.as_ref()?;
    let holds_state = state.membership.is_in_elastic_run();
    Some((schedulers::find(group.scheduler)?, GroupedJob { job, group, holds_state }))
}

fn resource(job: &HorovodJob, state: &State) -> Option<OwnedResource> {
    let (scheduler, grouped) = grouped(job, state)?;
    Some(OwnedResource::new(
        job,
        scheduler.kind(),
        grouped.group.name.clone(),
        scheduler.group_spec(&grouped),
    ))
}

/// The queue of a job whose pods Kueue takes although the job does not ask for it, as in a namespace with a
/// LocalQueue named `default`. One by one, two jobs could each be admitted in part.
pub fn assigned_queue(job: &HorovodJob, state: &State, observed: &Observed) -> Option<String> {
    if job.spec.scheduler() != Scheduler::Default {
        return None;
    }
    if let Some(known) = state.pod_group.as_ref().and_then(|group| group.assigned_queue.as_deref()) {
        return Some(
            job.spec.template["metadata"]["labels"][kueue::QUEUE_LABEL].as_str().unwrap_or(known).into(),
        );
    }
    // To form a group replaces the pods, so a job that runs is left as it is.
    if !state.membership.members().is_empty() {
        return None;
    }
    observed.existing(&state.pods).find_map(|pod| kueue::queue_of_lone_pod(pod).cloned())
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
            topology_key: job.spec.topology_key().map(String::from),
        });
    }
    labelled
}

fn under_kueue(state: &State) -> Option<&PodGroup> {
    state.pod_group.as_ref().filter(|group| group.scheduler == Scheduler::Kueue)
}

/// The job as it is run, which under Kueue is at the size of its group.
pub fn as_admitted<'a>(job: &'a HorovodJob, state: &State) -> Cow<'a, HorovodJob> {
    let mut job = Cow::Borrowed(job);
    if let Some(&PodGroup { size, .. }) =
        under_kueue(state).filter(|group| ![0, group.size].contains(&job.spec.desired_workers()))
    {
        let spec = &mut job.to_mut().spec;
        spec.replicas = size;
        spec.max_replicas = Some(size);
        spec.min_replicas = spec.min_replicas.map(|min| min.min(size));
    }
    job
}

/// Notes the size that Kueue holds the job to. A resize gets an Event when it is first ignored.
pub fn report_fixed_size(asked: &HorovodJob, state: &mut State, actions: &mut Actions) {
    let size =
        under_kueue(state).map(|group| FixedSize { kept: group.size, desired: asked.spec.desired_workers() });
    if let Some(size) = size.filter(|size| size.ignores_resize())
        && !state.observations.fixed_size.is_some_and(FixedSize::ignores_resize)
    {
        actions.emit(EventReason::ResizeIgnored, &conditions::fixed_size_message(size));
    }
    state.observations.fixed_size = size;
}

/// The pods that fill a place in Kueue's group. Kueue would delete one that came on top of them.
fn counted_by_kueue<'a>(state: &'a State, observed: &'a Observed) -> impl Iterator<Item = &'a Pod> {
    let pods = under_kueue(state).into_iter().flat_map(|group| {
        observed.pods.values().map(|pod| &**pod).filter(|pod| kueue::group_of(pod) == Some(&group.name))
    });
    pods.filter(|pod| {
        pod_status::phase(pod) != "Failed"
            && (pod.metadata.deletion_timestamp.is_none() || pod_status::node(pod).is_some())
    })
}

/// When a pod that will not go makes Kueue's group useless.
fn stuck_at(state: &State, observed: &Observed) -> Option<Timestamp> {
    counted_by_kueue(state, observed).filter_map(pod_status::stuck_at).min()
}

/// How many more pods may be created.
pub fn room(state: &State, observed: &Observed) -> usize {
    let taken = counted_by_kueue(state, observed).count();
    under_kueue(state).map_or(usize::MAX, |group| (group.size as usize).saturating_sub(taken))
}

/// What the group waits for, if anything.
pub fn wait(job: &HorovodJob, state: &State, observed: &Observed) -> Option<Wait> {
    let group = state.pod_group.as_ref()?;
    let is_gated = |pod: &Pod| pod_status::gates(pod).any(|gate| gate == kueue::GATE);
    let (reason, message) = match &observed.pod_group_error {
        Some(ApplyError::NotInstalled(crd)) => (
            WaitReason::SchedulerNotInstalled,
            format!(
                "The cluster lacks the CRD {crd}. Install that scheduler, or change spec.scheduling.scheduler."
            ),
        ),
        Some(ApplyError::Rejected(cause)) => {
            (WaitReason::PodGroupRejected, format!("The API server rejected the pod group: {cause}"))
        }
        None if let Some(going) =
            counted_by_kueue(state, observed).find(|pod| pod.metadata.deletion_timestamp.is_some()) =>
        {
            (
                WaitReason::Unschedulable,
                format!("Kueue takes no replacement for pod {} until that has ended.", going.name_any()),
            )
        }
        None if counted_by_kueue(state, observed).any(is_gated) => (
            WaitReason::WaitingForQueue,
            format!(
                "Waiting for Kueue's queue {}. `kubectl describe workload {}` says why.",
                job.spec.queue().unwrap_or_default(),
                group.name
            ),
        ),
        None => return None,
    };
    Some(Wait::new(reason, message))
}
