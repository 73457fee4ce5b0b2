//! The state machine's ledger, as a job's status stores it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use roundel_api::{self as api, HorovodJobStatus};
use roundel_rendezvous::membership::{Ledger, Member, Stage};
use roundel_rendezvous::{Attempt, Epoch, Host, Moment, WorkerId};

use super::{Observed, clock, pod_state};

pub fn load(status: &HorovodJobStatus) -> Ledger {
    let Some(stored) = &status.rendezvous else { return Ledger::default() };
    let time = stored.time.as_ref().map_or(Moment(0), |time| clock::moment(time.0));
    let member = |member: &api::Member| Member {
        worker: WorkerId(member.pod.clone()),
        host: Host { address: member.address, ports: member.ports.clone() },
        finished: member.finished,
    };
    Ledger {
        revision: stored.revision,
        epoch: Epoch(stored.epoch),
        attempt: Attempt(stored.attempt),
        failures: status.failures,
        members: stored.members.iter().map(member).collect(),
        stage: match stored.stage {
            api::Stage::Gathering => Stage::Gathering { not_before: time },
            api::Stage::Running => Stage::Running,
            api::Stage::Finishing => Stage::Finishing,
            api::Stage::Stopping => Stage::Stopping { since: time, planned: false },
            api::Stage::Reshaping => Stage::Stopping { since: time, planned: true },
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

pub fn store(ledger: &Ledger, status: &mut HorovodJobStatus, observed: &Observed) {
    let (stage, time) = match ledger.stage {
        Stage::Gathering { not_before } => {
            (api::Stage::Gathering, Some(not_before).filter(|time| time.0 > 0))
        }
        Stage::Running => (api::Stage::Running, None),
        Stage::Finishing => (api::Stage::Finishing, None),
        Stage::Stopping { since, planned: false } => (api::Stage::Stopping, Some(since)),
        Stage::Stopping { since, planned: true } => (api::Stage::Reshaping, Some(since)),
        Stage::Complete => (api::Stage::Complete, None),
        Stage::Failed => (api::Stage::Failed, None),
    };
    let member = |Member { worker, host, finished }: &Member| api::Member {
        pod: worker.0.clone(),
        node: node_of(&worker.0, status, observed),
        address: host.address,
        ports: host.ports.clone(),
        finished: *finished,
    };
    let members = ledger.members.iter().map(member).collect();
    status.failures = ledger.failures;
    status.restarts = ledger.attempt.0.saturating_sub(1);
    status.rendezvous = Some(api::Rendezvous {
        revision: ledger.revision,
        epoch: ledger.epoch.0,
        attempt: ledger.attempt.0,
        stage,
        time: time.map(|time| MicroTime(clock::timestamp(time))),
        members,
    });
}
