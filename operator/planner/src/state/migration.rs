//! Migrates a job whose status has no `internal` field. The first release stored jobs so, with its
//! working state all over the status. This is the only place where the public status is read back.

use k8s_openapi::jiff;
use roundel_membership::Timestamp;
use roundel_membership::machine::{AbortCause, FailureCause, Stage, StopCause};
use serde::Deserialize;
use serde_json::{Value, json};

use super::types::State;
use crate::clock;
use crate::wait::WaitReason;

/// Builds version 1 of the stored form, and parses that.
pub(super) fn from_whole_status(json: &str) -> serde_json::Result<State> {
    let old: Value = serde_json::from_str(json)?;
    let pods = || items(&old["pods"]);
    let checkpoint = &old["checkpoint"];
    let mut new = json!({
        "generation": old["observedGeneration"],
        "phase": old["phase"],
        "run_id": old["runId"],
        "runtime_image": old["runtimeImage"],
        "started_at": time(&old["startTime"]),
        "outcome": time(&old["completionTime"]).map(|at| json!({
            "at": at,
            "message": old["message"].as_str().unwrap_or_default(),
        })),
        "termination_message": old["terminationMessage"],
        "membership": membership(&old),
        "member_nodes": items(&old["rendezvous"]["members"]).map(|member| &member["node"]).collect::<Vec<_>>(),
        "pods": old["pods"],
        "pod_generation": old["podGeneration"],
        "gang": old.get("gang").map(|stored| gang(stored, &old["startTime"])),
        "pod_group": old.get("podGroup").map(|group| json!({
            "scheduler": group["scheduler"],
            "name": group["name"],
            "size": group["size"],
            "template_hash": group["blueprint"],
        })),
        "incidents": old["incidents"],
        "checkpoints": checkpoint.is_object().then(|| json!({
            "status": checkpoint,
            "resumed_attempt": checkpoint["resumedAttempt"],
        })),
        "observations": {
            "unseen_pods": pods().filter(|pod| pod["observed"] != true).map(|pod| &pod["index"]).collect::<Vec<_>>(),
            // So that a wait which goes on gets no second Event.
            "wait": WaitReason::deserialize(ready_reason(&old)).ok().map(|reason| json!({"reason": reason, "message": ""})),
            "progress": old.get("progress").map(progress),
            "holdup": old["holdup"],
            "transitions": transitions(&old["conditions"]),
        },
    });
    drop_nulls(&mut new);
    State::deserialize(new)
}

fn membership(status: &Value) -> Value {
    let old = &status["rendezvous"];
    let elastic = &old["elastic"];
    let waits_until = time(&old["time"]).filter(|_| old["stage"] == "Gathering");
    json!({
        "revision": old["revision"],
        "membership_id": old["epoch"],
        "attempt": old["attempt"],
        "stage": stage(status),
        "members": members(&old["members"]),
        "elasticity": elasticity(elastic),
        "failures": {"counted": status["failures"]},
        "backoff_until": time(&elastic["restartTime"]).max(waits_until),
        "saved_step": status["checkpoint"]["step"],
    })
}

fn stage(status: &Value) -> Stage {
    let old = &status["rendezvous"];
    let stopping = |cause| Stage::Stopping { since: time(&old["time"]).unwrap_or_default(), cause };
    match old["stage"].as_str() {
        Some("Running") => Stage::Running,
        Some("Finishing") => Stage::Finishing,
        Some("Stopping") => stopping(StopCause::Fault),
        Some("Reshaping") => stopping(StopCause::Resize),
        Some("Complete") => Stage::Complete,
        Some("Failed") => Stage::Failed {
            cause: match ready_reason(status).as_str() {
                Some("DeadlineExceeded") => FailureCause::Aborted(AbortCause::DeadlineExceeded),
                Some("PodFailurePolicy") => FailureCause::FatalExitCode,
                _ => FailureCause::BackoffLimitExceeded,
            },
        },
        _ => Stage::WaitingForWorkers { enough_since: time(&old["elastic"]["changeTime"]) },
    }
}

fn elasticity(old: &Value) -> Value {
    let initial_workers = number(&old["wantedAtStart"]);
    if old["active"] == true {
        json!({"Entered": {
            "initial_workers": initial_workers,
            "joiners": members(&old["joiners"]),
            "leavers": members(&old["leavers"]),
            "quorum": if old["held"] == true { "BelowMinimum" } else { "Met" },
            "min_valid_id": old["soundSince"],
            "last_failure_id": old["blamed"],
            "changed_at": time(&old["changeTime"]),
        }})
    } else if initial_workers > 0 {
        json!({"NotEntered": {"initial_workers": initial_workers}})
    } else {
        json!("Fixed")
    }
}

fn members(old: &Value) -> Value {
    let member = |old: &Value| {
        let host = json!({"address": old["address"], "ports": old["ports"]});
        json!({"worker": old["pod"], "host": host, "incarnation": old["life"], "finished": old["finished"]})
    };
    items(old).map(member).collect()
}

fn gang(old: &Value, start_time: &Value) -> Value {
    let at = time(&old["time"]);
    let stage = match old["state"].as_str() {
        Some("Forming") => json!({"Forming": {"over_quota_since": at}}),
        Some("Placing") => json!({"Placing": {"since": at.unwrap_or_default(), "placement": "OnTime"}}),
        Some("BackingOff") => json!({"BackingOff": {"until": at.unwrap_or_default()}}),
        _ => old["state"].clone(),
    };
    let requeue = (number(&old["releases"]) > 0).then(|| {
        let at = time(&old["releaseTime"]).or(time(start_time));
        json!({"count": old["releases"], "at": at, "explanation": old["releaseCause"].as_str().unwrap_or_default()})
    });
    json!({"stage": stage, "priority": old["priority"], "requeue": requeue})
}

fn progress(old: &Value) -> Value {
    json!({
        "step": old["step"],
        "membership_id": old["epoch"],
        "steps_per_second": old["stepsPerSecond"],
        "steps_lost": old["stepsLost"],
        "resizes": old["resizes"],
        "ranks": old["ranks"].as_u64().filter(|ranks| *ranks > 0),
        "last_recovery_seconds": old["lastRecoverySeconds"],
        "goodput": old["goodput"],
        "elapsed_seconds": old["elapsedSeconds"],
        "training_seconds": old["trainingSeconds"],
        "updated_at": time(&old["updateTime"]),
        "fault_at": time(&old["faultTime"]),
        "leaving_pod": old["leavingPod"],
    })
}

fn transitions(conditions: &Value) -> Value {
    let transition = |old: &Value| {
        let at = time(&old["lastTransitionTime"])?;
        Some((old["type"].as_str()?.to_owned(), json!({"holds": old["status"] == "True", "at": at})))
    };
    items(conditions).filter_map(transition).collect()
}

fn ready_reason(status: &Value) -> &Value {
    let ready = items(&status["conditions"]).find(|condition| condition["type"] == "Ready");
    ready.map_or(&Value::Null, |ready| &ready["reason"])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse::<jiff::Timestamp>().ok().map(clock::from_kubernetes)
}

/// A field that the old status left out gets its default.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
