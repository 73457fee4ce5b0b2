//! Frees a job with a `topologyKey` from a zone that has died. The scheduler counts a Terminating pod like
//! any other, so one that never ends would hold all later pods to its zone.

use roundel_api::{HorovodJob, Scheduler};

use crate::actions::Actions;
use crate::observed::Observed;
use crate::pod_status;
use crate::state::State;

/// Takes the job's label off the pods that are stuck, and that the membership no longer names.
pub fn free_dead_zone(job: &HorovodJob, state: &State, observed: &Observed, actions: &mut Actions) {
    // The operator no longer sees a pod without the label, and Kueue's quota depends on seeing it.
    if job.spec.topology_key().is_none() || job.spec.scheduler() == Scheduler::Kueue {
        return;
    }
    for (name, pod) in observed.pods.iter().filter(|(_, pod)| !pod_status::has_ended(pod)) {
        if let Some(stuck_at) = pod_status::stuck_at(pod)
            && !state.membership.includes(name)
            && actions.is_due(stuck_at, observed.now)
        {
            actions.unlabel.push(name.clone());
        }
    }
}
