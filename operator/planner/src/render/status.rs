//! The public status.

use kube::ResourceExt;
use roundel_api::{self as api, GangState, HorovodJob, HorovodJobStatus, JOB_LABEL};
use roundel_membership::machine::Member;

use super::{conditions, message};
use crate::clock;
use crate::state::{Gang, GangStage, Progress, State, UnreadableState, WorkerCounts};

/// Only the internal state has every worker of a larger job, so that the status fits into etcd.
const MAX_LISTED_WORKERS: usize = 1024;
/// The limit for short lists: the workers that are joining or leaving, and all lists beside a huge state.
const MAX_SHORT_LIST: usize = 64;
/// Only thousands of workers that are all being replaced make a state larger than this.
const MAX_STATE_BYTES_FOR_LONG_LISTS: usize = 900 << 10;

/// The status of `job` in `state`. It holds the state too.
pub fn render(job: &HorovodJob, state: &State) -> HorovodJobStatus {
    let WorkerCounts { desired, live, ready } = state.observations.workers;
    let membership = &state.membership;
    let internal = state.encode();
    let max_listed = if internal.data.len() > MAX_STATE_BYTES_FOR_LONG_LISTS {
        MAX_SHORT_LIST
    } else {
        MAX_LISTED_WORKERS
    };
    HorovodJobStatus {
        observed_generation: state.generation,
        phase: state.phase,
        message: message::summary(state).message,
        conditions: conditions::render(state),
        workers: format!("{ready}/{desired}"),
        replicas: live,
        ready_replicas: ready,
        selector: format!("{JOB_LABEL}={}", job.name_any()),
        restarts: membership.attempt().0.saturating_sub(1),
        failures: membership.failures(),
        expired_failures: Some(membership.expired_failures()).filter(|count| *count > 0),
        start_time: state.started_at.map(clock::time),
        completion_time: state.outcome.as_ref().map(|outcome| clock::time(outcome.at)),
        termination_message: state.termination_message.clone(),
        gang: state.gang.as_ref().map(gang),
        pod_group: state.pod_group.as_ref().map(|group| api::PodGroup {
            scheduler: group.scheduler,
            name: group.name.clone(),
            size: group.size,
        }),
        incidents: state.incidents.clone(),
        run_id: state.run_id.clone(),
        progress: state.observations.progress.as_ref().map(progress),
        holdup: state.observations.holdup.clone(),
        checkpoint: state.checkpoints.as_ref().map(|checkpoints| checkpoints.status.clone()),
        runtime_image: Some(state.runtime_image.clone()),
        pods: state.pods.iter().take(max_listed).cloned().collect(),
        membership: Some(membership_of(state, max_listed)),
        internal: Some(internal),
    }
}

/// Every member of a job, for a reader whose status lists only the first.
pub fn all_members(internal: &api::InternalState) -> Result<Vec<api::Member>, UnreadableState> {
    Ok(membership_of(&State::decode(internal)?, usize::MAX).members)
}

fn gang(gang: &Gang) -> api::Gang {
    let state = match gang.stage {
        GangStage::Forming { .. } => GangState::Forming,
        GangStage::Waiting => GangState::Waiting,
        GangStage::Placing { .. } => GangState::Placing,
        GangStage::Placed => GangState::Placed,
        GangStage::BackingOff { .. } => GangState::BackingOff,
    };
    api::Gang { state, requeue_count: gang.requeue.as_ref().map(|requeue| requeue.count) }
}

fn progress(progress: &Progress) -> api::Progress {
    api::Progress {
        step: progress.step,
        steps_per_second: progress.steps_per_second,
        steps_lost: progress.steps_lost,
        resizes: progress.resizes,
        last_recovery_seconds: progress.last_recovery_seconds,
        goodput: progress.goodput,
        elapsed_seconds: progress.elapsed_seconds,
        update_time: progress.updated_at.map(clock::micro_time),
        membership: Some(progress.membership_id.0).filter(|number| *number > 0),
    }
}

fn membership_of(state: &State, max_listed: usize) -> api::Membership {
    let membership = &state.membership;
    let listed = membership.ranked().zip(&state.member_nodes).take(max_listed);
    let members = listed.map(|((first_rank, member), node)| api::Member {
        pod: member.worker.0.clone(),
        node: node.clone(),
        address: member.host.address,
        port: member.host.ports.first().copied().unwrap_or_default(),
        first_rank: first_rank.0,
        slots: member.slots() as u32,
    });
    let names = |workers: &[Member]| {
        workers.iter().take(MAX_SHORT_LIST).map(|member| member.worker.0.clone()).collect()
    };
    api::Membership {
        number: membership.membership_id().0,
        ranks: membership.world_size() as u32,
        below_min_replicas: membership.is_below_minimum(),
        change_time: membership.changed_at().map(clock::micro_time),
        members: members.collect(),
        joining: names(membership.joiners()),
        leaving: names(membership.leavers()),
    }
}
