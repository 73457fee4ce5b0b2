//! Notes how many workers are ready, and what the job waits for.

use std::collections::HashSet;

use kube::ResourceExt;
use roundel_api::HorovodJob;
use roundel_membership::machine::{Stage, Worker, WorkerHealth};

use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::pod_status;
use crate::state::{Startup, State, WorkerCounts};
use crate::wait::Wait;

pub fn count_workers(job: &HorovodJob, state: &mut State, workers: &[Worker], observed: &Observed) {
    let mut counts = WorkerCounts { desired: job.spec.desired_workers(), live: 0, ready: 0 };
    if !state.is_finished() {
        // A member trains on while it is out of touch with the operator.
        let members: HashSet<_> = state.membership.members().iter().map(|member| &member.worker).collect();
        let is_ready = |worker: &&Worker| {
            let stays = matches!(worker.health, WorkerHealth::Present | WorkerHealth::Superseded);
            worker.is_ready() || (stays && members.contains(&worker.id))
        };
        counts.live = observed.existing(&state.pods).filter(|pod| !pod_status::has_ended(pod)).count() as u32;
        counts.ready = counts.desired.min(workers.iter().filter(is_ready).count() as u32);
    }
    state.observations.workers = counts;
}

/// A wait gets an Event when it begins, and no further one while only its message changes.
pub fn set_wait(state: &mut State, wait: Option<Wait>, observed: &Observed, actions: &mut Actions) {
    if let Some(new) = &wait
        && state.observations.wait.as_ref().is_none_or(|old| old.reason != new.reason)
    {
        actions.emit(EventReason::Wait(new.reason), &new.message);
    }
    let is_starting = wait.is_none() && matches!(state.membership.stage(), Stage::WaitingForWorkers { .. });
    state.observations.startup = if is_starting { startup(state, observed) } else { None };
    state.observations.wait = wait;
}

fn startup(state: &State, observed: &Observed) -> Option<Startup> {
    if let Some(until) = state.membership.backoff_until().filter(|until| observed.now < *until) {
        return Some(Startup::BackingOff { until });
    }
    let pending = observed.existing(&state.pods).find(|pod| pod_status::phase(pod) == "Pending")?;
    Some(Startup::PodPending { pod: pending.name_any() })
}
