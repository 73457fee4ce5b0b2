//! The state machine's ledger, as a job's status stores it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use roundel_api::{self as api, HorovodJobStatus};
use roundel_membership::machine::{
    Elasticity, Member, MembershipState, Retries, Stage, StopCause, Termination,
};
use roundel_membership::{Attempt, Host, MembershipId, Rank, Timestamp, WorkerId};

use super::{Observed, clock, pod_state};

pub fn load(status: &HorovodJobStatus) -> MembershipState {
    let Some(stored) = &status.rendezvous else { return MembershipState::default() };
    let moment = |time: &Option<MicroTime>| time.as_ref().map_or(Timestamp(0), |time| clock::moment(time.0));
    let time = moment(&stored.time);
    let member = |member: &api::Member| Member {
        worker: WorkerId(member.pod.clone()),
        host: Host { address: member.address, ports: member.ports.clone() },
        incarnation: member.life.unwrap_or(0),
        finished: member.finished,
    };
    let elastic = |stored: &api::Elasticity| Elasticity {
        active: stored.active,
        wanted_at_start: stored.wanted_at_start as usize,
        joiners: stored.joiners.iter().map(member).collect(),
        leavers: stored.leavers.iter().map(member).collect(),
        held: stored.held,
        min_valid_id: MembershipId(stored.sound_since),
        blamed: MembershipId(stored.blamed),
        changed_at: moment(&stored.change_time),
        restart_at: moment(&stored.restart_time),
        failed_joins: stored.failed_joins,
        failed_join_revision: stored.failed_join_revision,
        resets: stored.resets,
        reset_step: stored.reset_step,
    };
    let retries = |stored: &api::Retries| Retries {
        setbacks: stored.setbacks,
        setback_until: moment(&stored.setback_time),
        setback_work: Duration::from_secs(stored.setback_training_seconds.into()),
        failure_marks: stored
            .failure_training_seconds
            .iter()
            .map(|mark| Duration::from_secs((*mark).into()))
            .collect(),
        expired_failures: stored.expired_failures,
    };
    let termination = |stored: &api::Termination| Termination {
        worker: WorkerId(stored.pod.clone()),
        rank: stored.rank.map(Rank),
        since: clock::moment(stored.time.0),
    };
    MembershipState {
        revision: stored.revision,
        membership_id: MembershipId(stored.epoch),
        attempt: Attempt(stored.attempt),
        failures: status.failures,
        retries: stored.retries.as_ref().map(retries).unwrap_or_default(),
        terminations: stored.terminations.iter().map(termination).collect(),
        saved_step: status.checkpoint.as_ref().and_then(|known| known.step),
        members: stored.members.iter().map(member).collect(),
        elastic: stored.elastic.as_ref().map(elastic).unwrap_or_default(),
        stage: match stored.stage {
            api::Stage::Gathering => Stage::Gathering { not_before: time },
            api::Stage::Running => Stage::Running,
            api::Stage::Finishing => Stage::Finishing,
            api::Stage::Stopping if stored.stalled => {
                Stage::Stopping { since: time, cause: StopCause::Stall }
            }
            api::Stage::Stopping => Stage::Stopping { since: time, cause: StopCause::Fault },
            api::Stage::Reshaping => Stage::Stopping { since: time, cause: StopCause::Resize },
            api::Stage::Complete => Stage::Complete,
            api::Stage::Failed => Stage::Failed,
        },
    }
}

/// A member's node is on record, because it must be named after the pod has gone.
pub fn node_of(pod: &str, status: &HorovodJobStatus, observed: &Observed) -> Option<String> {
    match observed.pods.get(pod) {
        Some(pod) => pod_state::node(pod).cloned(),
        None => status.rendezvous.as_ref()?.members.iter().find(|member| member.pod == pod)?.node.clone(),
    }
}

pub fn store(ledger: &MembershipState, status: &mut HorovodJobStatus, observed: &Observed) {
    let (stage, time) = match ledger.stage {
        Stage::Gathering { not_before } => (api::Stage::Gathering, Some(not_before)),
        Stage::Running => (api::Stage::Running, None),
        Stage::Finishing => (api::Stage::Finishing, None),
        Stage::Stopping { since, cause: StopCause::Resize } => (api::Stage::Reshaping, Some(since)),
        Stage::Stopping { since, .. } => (api::Stage::Stopping, Some(since)),
        Stage::Complete => (api::Stage::Complete, None),
        Stage::Failed => (api::Stage::Failed, None),
    };
    let member = |Member { worker, host, incarnation: life, finished }: &Member| api::Member {
        pod: worker.0.clone(),
        node: node_of(&worker.0, status, observed),
        address: host.address,
        ports: host.ports.clone(),
        life: Some(*life).filter(|life| *life > 0),
        finished: *finished,
    };
    let members = ledger.members.iter().map(member).collect();
    let micro_time = |moment: Timestamp| (moment.0 > 0).then(|| clock::micro_time(moment));
    let elastic = Some(&ledger.elastic).filter(|elastic| **elastic != Elasticity::default()).map(|elastic| {
        api::Elasticity {
            active: elastic.active,
            wanted_at_start: elastic.wanted_at_start as u32,
            joiners: elastic.joiners.iter().map(member).collect(),
            leavers: elastic.leavers.iter().map(member).collect(),
            held: elastic.held,
            sound_since: elastic.min_valid_id.0,
            blamed: elastic.blamed.0,
            change_time: micro_time(elastic.changed_at),
            restart_time: micro_time(elastic.restart_at),
            failed_joins: elastic.failed_joins,
            failed_join_revision: elastic.failed_join_revision,
            resets: elastic.resets,
            reset_step: elastic.reset_step,
        }
    });
    let retries = Some(&ledger.retries).filter(|retries| **retries != Retries::default());
    let retries = retries.map(|retries| api::Retries {
        setbacks: retries.setbacks,
        setback_time: micro_time(retries.setback_until),
        setback_training_seconds: retries.setback_work.as_secs() as u32,
        failure_training_seconds: retries.failure_marks.iter().map(|mark| mark.as_secs() as u32).collect(),
        expired_failures: retries.expired_failures,
    });
    let termination = |Termination { worker, rank, since }: &Termination| api::Termination {
        pod: worker.0.clone(),
        rank: rank.map(|rank| rank.0),
        time: clock::micro_time(*since),
    };
    status.failures = ledger.failures;
    status.restarts = ledger.attempt.0.saturating_sub(1);
    status.rendezvous = Some(api::Rendezvous {
        revision: ledger.revision,
        epoch: ledger.membership_id.0,
        attempt: ledger.attempt.0,
        stage,
        time: time.and_then(micro_time),
        stalled: matches!(ledger.stage, Stage::Stopping { cause: StopCause::Stall, .. }),
        members,
        elastic,
        retries,
        terminations: ledger.terminations.iter().map(termination).collect(),
    });
}
