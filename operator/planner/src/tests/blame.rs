//! What the kubelet does to a pod: whose fault it is, and that no cycle of it spins.

use super::*;

/// The agent gets SIGTERM and ends, and only then does the pod get its final status.
fn terminate(world: &mut World, name: &str, mut final_status: Value) {
    let ended = json!({"exitCode": 143, "startedAt": "1970-01-01T00:16:40Z", "message": "step 7"});
    let containers = json!([container("train", "terminated", ended)]);
    world.report(name).leaving = true;
    world.turn();
    world.exit(name, 143, ExitCause::Stopped, "");
    world.observed.last_report.get_mut(&WorkerId(name.into())).unwrap().connected = false;
    world.edit_named(name, |pod| pod["status"]["containerStatuses"] = containers.clone());
    let known = world.status().incidents.clone();
    for _ in 0..4 {
        world.turn();
    }
    assert_eq!(world.status().incidents, known, "the blame did not wait for the final status");
    final_status["phase"] = json!("Failed");
    final_status["containerStatuses"] = containers;
    world.edit_named(name, |pod| pod["status"] = final_status);
    world.settle();
}

#[test]
fn what_the_kubelet_does_for_a_pods_own_fault_counts_and_the_logs_stay() {
    for (final_status, words) in [
        (json!({}), "failed liveness or startup probe"),
        (json!({"reason": "Evicted", "message": "Over the limit. "}), "(Evicted: Over the limit)"),
        (json!({"reason": "DeadlineExceeded"}), "(DeadlineExceeded)"),
    ] {
        for (mut world, restarts) in [(World::running(2, 1), 1), (World::elastic(2, 1, 1), 0)] {
            let names = [world.name(1), world.name(0)];
            terminate(&mut world, &names[0], final_status.clone());
            world.assert_state(Phase::Running, restarts, 1);
            terminate(&mut world, &names[1], final_status.clone());
            world.assert_state(Phase::Failed, restarts, 2);
            world.assert_says("BackoffLimitExceeded", words);
            assert_eq!(world.reasons(), ["WorkerFailed"; 2]);
            assert!(names.iter().all(|name| world.observed.pods.contains_key(name)));
            assert!(world.status().message.ends_with("step 7"));
        }
    }
}

#[test]
fn a_disruption_that_shows_only_in_the_final_status_is_free() {
    let pressure = json!({"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"});
    for mut world in [World::running(2, 0), World::elastic(2, 1, 0)] {
        let name = world.name(1);
        terminate(&mut world, &name, json!({"reason": "Evicted", "conditions": [pressure]}));
        assert_eq!((world.status().phase, world.reasons()), (Phase::Running, vec!["WorkerLost".into()]));
        assert_eq!(world.status().incidents[0].loss, Some(roundel_api::LossReason::Disrupted));
    }
}

#[test]
fn a_newcomer_that_fails_its_probe_cannot_fail_the_job() {
    let mut world = World::elastic(1, 1, 0);
    world.job.spec.replicas = 2;
    world.settle();
    let name = world.name(1);
    terminate(&mut world, &name, json!({}));
    world.assert_state(Phase::Running, 0, 0);
    assert_eq!(world.reasons(), ["JoinFailed"]);
}

/// Seconds from `fault` until the job has a new pod, and runs again if it did.
fn wait_after(world: &mut World, fault: impl FnOnce(&mut World)) -> u64 {
    let (start, made) = (world.observed.now, world.created.len());
    fault(world);
    while world.created.len() == made || world.status().phase == Phase::Restarting {
        world.observed.now = world.turn().unwrap();
    }
    start.until(world.observed.now).as_secs()
}

#[test]
fn pods_that_a_node_refuses_back_off_and_even_a_lone_worker_avoids_that_node() {
    for reason in ["OutOfnvidia.com/gpu", "TopologyAffinityError", "Evicted"] {
        let mut world = World::pending(json!({}));
        let refuse = |world: &mut World| {
            world.edit_pod(0, |pod| {
                pod["spec"]["nodeName"] = json!("bad");
                pod["status"] = json!({"phase": "Failed", "reason": reason, "message": "Pod was rejected"});
            })
        };
        assert_eq!([(); 4].map(|()| wait_after(&mut world, refuse)), [1, 2, 4, 8]);
        world.assert_state(Phase::Pending, 0, 0);
        assert!(world.status().incidents[0].message.contains(&format!("did not start it: {reason}")));
        assert!(json!(world.observed.pods[&world.name(0)].spec).to_string().contains(r#"["bad"]"#));
    }
}

#[test]
fn losses_back_off_until_the_job_makes_progress_or_stays_up() {
    let mut world = World::running(2, 0);
    let lose = |world: &mut World| world.remove_pod(&world.name(1));
    assert_eq!([(); 4].map(|()| wait_after(&mut world, lose)), [0, 1, 2, 4]);
    report_throughput(&mut world, 30, 10, 20);
    assert_eq!([(); 3].map(|()| wait_after(&mut world, lose)), [0, 1, 2]);
    world.observed.now = world.observed.now + Duration::from_secs(600);
    assert_eq!(wait_after(&mut world, lose), 0);
    world.assert_state(Phase::Running, 8, 0);
}

#[test]
fn failures_expire_after_ten_minutes_of_kept_work() {
    let mut world = World::running(1, 2);
    for crash in 1..=7 {
        report_throughput(&mut world, 400, crash * 100, crash * 400);
        world.turn();
        world.exit(&world.name(0), 1, ExitCause::Own, "");
        world.settle();
    }
    world.assert_state(Phase::Running, 7, 2);
    assert_eq!(world.membership().expired_failures(), 5);
}

#[test]
fn work_that_each_restart_throws_away_expires_no_failure() {
    let mut world = World::running(1, 2);
    for _ in 0..3 {
        report_throughput(&mut world, 10, 1, 10);
        report_throughput(&mut world, 3600, 360, 3600);
        world.turn();
        world.exit(&world.name(0), 1, ExitCause::Own, "");
        world.settle();
    }
    world.assert_state(Phase::Failed, 2, 3);
}

/// Every rank gives its membership up. Returns the seconds until the next.
fn reset(world: &mut World) -> u64 {
    let (start, number) = (world.observed.now, world.membership().membership_id());
    for index in 0..2 {
        world.progress(&world.name(index), Activity::Waiting, true);
    }
    while world.membership().membership_id() == number && world.status().phase == Phase::Running {
        world.observed.now = world.turn().unwrap();
    }
    start.until(world.observed.now).as_secs()
}

#[test]
fn resets_with_no_new_step_back_off_and_then_count() {
    let mut world = World::elastic(2, 1, 1);
    assert_eq!([(); 8].map(|()| reset(&mut world)), [0, 1, 2, 4, 8, 16, 32, 64]);
    assert_eq!(world.reasons(), ["ResetLoop"; 2]);
    world.assert_says("BackoffLimitExceeded", "HorovodInternalError 8 times in a row");
}

#[test]
fn resets_between_which_the_job_gets_further_are_free() {
    let mut world = World::elastic(2, 1, 0);
    for step in 1..20 {
        report_throughput(&mut world, 5, step, step);
        assert_eq!(reset(&mut world), 0);
    }
    world.assert_state(Phase::Running, 0, 0);
}

/// Worker `accuser` has had no answer from `accused`.
fn accuse(world: &mut World, accuser: usize, accused: usize) {
    let peer = world.membership().members()[accused].host.heartbeat_address();
    world.report(&world.name(accuser)).silent.push(Silence { peer, overdue: true });
}

#[test]
fn a_silent_member_of_a_fixed_size_job_is_dropped_without_a_wait_and_counts_against_its_node() {
    let mut world = World::running(3, 0);
    for restarts in 1..=3 {
        let (start, silent) = (world.observed.now, world.name(2));
        world.edit_pod(2, |pod| pod["spec"]["nodeName"] = json!("bad"));
        world.observed.last_report.remove(&WorkerId(silent.clone()));
        for accuser in 0..2 {
            accuse(&mut world, accuser, 2);
        }
        world.settle();
        world.assert_state(Phase::Running, restarts, 0);
        let incident = world.status().incidents.last().unwrap();
        assert_eq!((&incident.pod, &incident.time), (&silent, &clock::time(start)));
    }
    assert!(world.status().incidents[0].message.ends_with("on node bad) was lost: it stopped answering."));
    assert!(world.events.iter().any(|event| event.starts_with("NodeAvoided")));
}

#[test]
fn the_silence_of_a_member_that_reaches_the_operator_or_has_finished_or_crashed_is_no_loss() {
    let mut world = World::running(3, 0);
    accuse(&mut world, 0, 1);
    world.settle();
    world.exit(&world.name(1), 0, ExitCause::Own, "");
    world.settle();
    world.observed.last_report.remove(&WorkerId(world.name(1)));
    world.settle();
    world.assert_state(Phase::Running, 0, 0);
    accuse(&mut world, 0, 2);
    world.end_container(2, "Failed", json!({"exitCode": 137}));
    world.settle();
    world.assert_state(Phase::Failed, 0, 1);
}

#[test]
fn a_pod_that_is_made_again_under_a_members_name_is_a_loss() {
    let mut world = World::running(2, 0);
    *world.report(&world.name(0)) = Report::idle(Host { address: [192, 0, 2, 9].into(), ports: vec![9] });
    world.exit(&world.name(1), 1, ExitCause::PeerLost, "");
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert_eq!(world.reasons(), ["WorkerLost"]);
}

#[test]
fn a_lack_of_memory_counts_against_the_job_and_never_against_its_node() {
    for (cause, is_avoided) in [(ExitCause::Own, true), (ExitCause::OutOfMemory, false)] {
        let mut world = World::running(2, 9);
        world.edit_pod(1, |pod| pod["spec"]["nodeName"] = json!("bad"));
        let culprit = world.name(1);
        for failure in 0..3 {
            world.exit(&culprit, 1, cause, "");
            while world.status().failures == failure
                || (failure < 2 && world.status().phase != Phase::Running)
            {
                world.observed.now = world.turn().unwrap();
            }
            world.turn();
        }
        world.turn();
        assert_eq!(world.events.iter().any(|event| event.starts_with("NodeAvoided")), is_avoided);
    }
}
