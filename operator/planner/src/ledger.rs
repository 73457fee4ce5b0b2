//! The state machine's ledger, as a job's status stores it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use roundel_api::{self as api, HorovodJobStatus};
use roundel_membership::Timestamp;
use roundel_membership::machine::{Member, MembershipState, Stage, StopCause};
use serde_json::{Value, json};

use super::{Observed, clock, pod_state};

pub fn load(status: &HorovodJobStatus) -> MembershipState {
    let Some(stored) = &status.rendezvous else { return MembershipState::default() };
    let moment = |time: &Option<MicroTime>| time.as_ref().map(|time| clock::moment(time.0));
    let members = |all: &[api::Member]| -> Value {
        all.iter().map(|m| json!({"worker": m.pod, "host": {"address": m.address, "ports": m.ports}, "incarnation": m.life.unwrap_or(0), "finished": m.finished})).collect()
    };
    let seconds = |seconds: u32| std::time::Duration::from_secs(seconds.into());
    let (elastic, retries) = (stored.elastic.as_ref(), stored.retries.clone().unwrap_or_default());
    let stopping = |cause: StopCause| json!({"Stopping": {"since": moment(&stored.time), "cause": cause}});
    let state = json!({
        "revision": stored.revision, "membership_id": stored.epoch, "attempt": stored.attempt,
        "members": members(&stored.members),
        "stage": match stored.stage {
            api::Stage::Gathering => json!({"WaitingForWorkers": {"enough_since": elastic.and_then(|e| moment(&e.change_time))}}),
            api::Stage::Stopping => stopping(if stored.stalled { StopCause::Stall } else { StopCause::Fault }),
            api::Stage::Reshaping => stopping(StopCause::Resize),
            api::Stage::Failed => json!({"Failed": {"cause": "BackoffLimitExceeded"}}),
            other => json!(other),
        },
        "elasticity": match elastic {
            Some(e) if e.active => json!({"Entered": {
                "initial_workers": e.wanted_at_start, "joiners": members(&e.joiners), "leavers": members(&e.leavers),
                "quorum": if e.held { "BelowMinimum" } else { "Met" }, "min_valid_id": e.sound_since, "last_failure_id": e.blamed,
                "changed_at": moment(&e.change_time), "resets": {"count": e.resets, "step": e.reset_step}}}),
            Some(e) if e.wanted_at_start > 0 => json!({"NotEntered": {"initial_workers": e.wanted_at_start}}),
            _ => json!("Fixed"),
        },
        "failures": {"counted": status.failures, "expired": retries.expired_failures,
            "kept_work": retries.failure_training_seconds.iter().copied().map(seconds).collect::<Vec<_>>()},
        "setbacks": moment(&retries.setback_time).map(|until| json!({"count": retries.setbacks, "until": until, "kept_work": seconds(retries.setback_training_seconds)})),
        "failed_joins": elastic.filter(|e| e.failed_joins > 0).map(|e| json!({"count": e.failed_joins, "revision": e.failed_join_revision})),
        "backoff_until": elastic.and_then(|e| moment(&e.restart_time)).max(moment(&stored.time).filter(|_| stored.stage == api::Stage::Gathering)),
        "terminations": stored.terminations.iter().map(|t| json!({"worker": t.pod, "rank": t.rank, "since": clock::moment(t.time.0)})).collect::<Value>(),
        "saved_step": status.checkpoint.as_ref().and_then(|known| known.step),
    });
    serde_json::from_value(state).expect("the fields have the state's types")
}

/// A member's node is on record, because it must be named after the pod has gone.
pub fn node_of(pod: &str, status: &HorovodJobStatus, observed: &Observed) -> Option<String> {
    match observed.pods.get(pod) {
        Some(pod) => pod_state::node(pod).cloned(),
        None => status.rendezvous.as_ref()?.members.iter().find(|member| member.pod == pod)?.node.clone(),
    }
}

pub fn store(ledger: &MembershipState, status: &mut HorovodJobStatus, observed: &Observed) {
    let (stage, time) = match ledger.stage() {
        Stage::WaitingForWorkers { .. } => (api::Stage::Gathering, ledger.backoff_until()),
        Stage::Running => (api::Stage::Running, None),
        Stage::Finishing => (api::Stage::Finishing, None),
        Stage::Stopping { since, cause: StopCause::Resize } => (api::Stage::Reshaping, Some(since)),
        Stage::Stopping { since, .. } => (api::Stage::Stopping, Some(since)),
        Stage::Complete => (api::Stage::Complete, None),
        Stage::Failed { .. } => (api::Stage::Failed, None),
    };
    let members = |all: &[Member]| {
        let member = |m: &Member| api::Member {
            pod: m.worker.0.clone(),
            node: node_of(&m.worker.0, status, observed),
            address: m.host.address,
            ports: m.host.ports.clone(),
            life: Some(m.incarnation).filter(|life| *life > 0),
            finished: m.finished,
        };
        all.iter().map(member).collect::<Vec<_>>()
    };
    let state = json!(ledger);
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    let micro_time = |value: &Value| value.as_u64().map(|at| clock::micro_time(Timestamp(at)));
    let (run, setbacks) = (&state["elasticity"]["Entered"], &state["setbacks"]);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
    let rendezvous = api::Rendezvous {
        revision: ledger.revision(),
        epoch: ledger.membership_id().0,
        attempt: ledger.attempt().0,
        stage,
        time: time.map(clock::micro_time),
        stalled: matches!(ledger.stage(), Stage::Stopping { cause: StopCause::Stall, .. }),
        members: members(ledger.members()),
        elastic: Some(api::Elasticity {
            active: ledger.is_in_elastic_run(),
            wanted_at_start: ledger.initial_workers().unwrap_or(0) as u32,
            joiners: members(ledger.joiners()),
            leavers: members(ledger.leavers()),
            held: ledger.is_below_minimum(),
            sound_since: ledger.min_valid_id().0,
            blamed: number(&run["last_failure_id"]) as u32,
            change_time: micro_time(&run["changed_at"])
                .or(micro_time(&state["stage"]["WaitingForWorkers"]["enough_since"])),
            restart_time: ledger.backoff_until().map(clock::micro_time),
            failed_joins: ledger.failed_joins(),
            failed_join_revision: number(&state["failed_joins"]["revision"]),
            resets: number(&run["resets"]["count"]) as u32,
            reset_step: number(&run["resets"]["step"]).min(i64::MAX as u64),
        }),
        retries: Some(api::Retries {
            setbacks: number(&setbacks["count"]) as u32,
            setback_time: micro_time(&setbacks["until"]),
            setback_training_seconds: number(&setbacks["kept_work"]["secs"]) as u32,
            failure_training_seconds: list(&state["failures"]["kept_work"])
                .map(|work| number(&work["secs"]) as u32)
                .collect(),
            expired_failures: ledger.expired_failures(),
        }),
        terminations: list(&state["terminations"])
            .map(|t| api::Termination {
                pod: t["worker"].as_str().unwrap_or_default().into(),
                rank: t["rank"].as_u64().map(|rank| rank as u32),
                time: clock::micro_time(Timestamp(number(&t["since"]))),
            })
            .collect(),
    };
    status.failures = ledger.failures();
    status.restarts = ledger.attempt().0.saturating_sub(1);
    status.rendezvous = Some(rendezvous);
}
