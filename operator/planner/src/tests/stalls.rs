//! Stalls and stragglers, as a job's owner sees them.

use super::*;

fn diagnose(world: &mut World, mut diagnosis: Value) {
    diagnosis["epoch"] = json!(world.status().membership.as_ref().unwrap().number);
    world.report(&world.name(0)).processes[0].diagnosis = serde_json::from_value(diagnosis).unwrap();
    world.settle();
}

fn stalled(seconds: u64) -> Value {
    let missing = json!([{"rank": 2, "tensors": ["allreduce.lo\nss"], "silent": false}]);
    json!({"stall": {"seconds": seconds, "ranks": 1, "missing": missing}, "figures": [[seconds, 0, 0, 0]]})
}

#[test]
fn a_stall_is_told_once_causes_no_further_writes_and_clears() {
    let mut world = World::running(3, 0);
    let calm = world.status().clone();
    diagnose(&mut world, stalled(60));
    let words =
        format!(r#"Rank 2 (pod {} on node node1) has not submitted "allreduce.lo\nss"."#, world.name(2));
    assert_eq!(world.events.last(), Some(&format!("RanksMissing: {words}")));
    assert!(world.status().message.ends_with(&words));

    let (status, events) = (world.status().clone(), world.events.len());
    diagnose(&mut world, stalled(86_400));
    let last_report = std::mem::take(&mut world.observed.last_report);
    assert_eq!((&world.plan().status, world.status(), world.events.len()), (&status, &status, events));

    world.observed.last_report = last_report;
    diagnose(&mut world, json!({}));
    assert_eq!(world.status(), &calm);
    assert!(world.events[events].starts_with("RanksInStep"));
}

#[test]
fn a_stall_past_its_timeout_is_a_failure_that_is_retried_in_place() {
    let mut world = World::running(3, 1);
    world.job.spec.runtime.stall_timeout_seconds = Some(100);
    diagnose(&mut world, stalled(99));
    world.assert_state(Phase::Running, 0, 0);
    diagnose(&mut world, stalled(100));
    world.assert_state(Phase::Running, 1, 1);
    assert_eq!((world.created.len(), &world.status().holdup), (3, &None));
    assert_eq!(world.status().incidents[0].pod, world.name(2));
    diagnose(&mut world, stalled(100));
    world.assert_state(Phase::Failed, 1, 2);
    assert!(world.status().message.contains("stallTimeoutSeconds of 100. Rank 2"));
}

#[test]
fn slow_ranks_are_named_and_many_are_counted() {
    let mut world = World::running(5, 0);
    diagnose(&mut world, json!({"slow": [1, 2, 3, 4]}));
    let holdup = world.status().holdup.clone().unwrap();
    assert_eq!((holdup.reason, holdup.ranks), (roundel_api::HoldupReason::RanksSlow, vec![1, 2, 3, 4]));
    assert!(holdup.message.ends_with("keeps the others waiting. In all, 4 ranks are slow."));
}

#[test]
fn a_restart_after_a_stall_backs_off_and_is_timed_as_a_recovery() {
    let mut world = World::running(3, 1);
    world.job.spec.runtime.stall_timeout_seconds = Some(100);
    diagnose(&mut world, stalled(100));
    report_throughput(&mut world, 2, 1, 1);
    assert_eq!(world.status().progress.as_ref().unwrap().last_recovery_seconds, Some(3.0));
}
