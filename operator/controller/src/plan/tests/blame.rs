//! What the kubelet does to a pod: whose fault it is, and that no cycle of it spins.

use super::*;

/// The agent gets SIGTERM and ends, and only then does the pod get its final status.
fn terminate(world: &mut World, name: &str, mut final_status: Value) {
    let ended = json!({"exitCode": 143, "startedAt": "1970-01-01T00:16:40Z", "message": "step 7"});
    let containers = json!([container("train", "terminated", ended)]);
    world.report(name).leaving = true;
    world.turn();
    world.exit(name, 143, ExitCause::Stopped, "");
    world.observed.heard.get_mut(&WorkerId(name.into())).unwrap().connected = false;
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
        assert_eq!((world.status().phase, world.reasons()), (Phase::Running, vec!["WorkerLost"]));
        assert_eq!(world.status().incidents[0].loss, Some(roundel_api::Loss::Disrupted));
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
    report_pace(&mut world, 30, 10, 20);
    assert_eq!([(); 3].map(|()| wait_after(&mut world, lose)), [0, 1, 2]);
    world.observed.now = world.observed.now + Duration::from_secs(600);
    assert_eq!(wait_after(&mut world, lose), 0);
    world.assert_state(Phase::Running, 8, 0);
}
