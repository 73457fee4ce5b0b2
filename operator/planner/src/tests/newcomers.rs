//! Workers that come to an elastic job, and fail before they have its state.

use super::*;

/// A job of two that has been scaled to three. The third worker's processes have started.
fn growing(min_replicas: u32) -> World {
    let mut world = World::elastic(2, min_replicas, 0);
    world.job.spec.replicas = 3;
    world.settle();
    world
}

fn admit(world: &mut World, name: &str) {
    world.progress(name, Activity::Waiting, false);
    world.settle();
    world.progress(name, Activity::Training, false);
    assert!(world.membership().members().iter().any(|member| member.worker.0 == name));
}

#[test]
fn a_newcomer_that_keeps_failing_backs_off_and_cannot_fail_the_job() {
    let ways: [fn(&mut World); 4] = [
        |world| world.exit(&world.name(2), 1, ExitCause::Own, "no such file"),
        |world| world.exit(&world.name(2), 0, ExitCause::Own, "no such file"),
        |world| world.end_container(2, "Failed", json!({"exitCode": 137, "message": "no such file"})),
        |world| {
            admit(world, &world.name(2));
            world.exit(&world.name(2), 1, ExitCause::Own, "no such file");
        },
    ];
    for fail in ways {
        let mut world = growing(2);
        let fatal = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}});
        world.job.spec.pod_failure_policy = serde_json::from_value(json!({"rules": [fatal]})).unwrap();
        let waits = [(); 4].map(|()| {
            fail(&mut world);
            let failed_at = world.observed.now;
            world.settle();
            failed_at.until(world.observed.now).as_secs()
        });
        assert_eq!((waits, world.reasons()), ([1, 2, 4, 8], vec!["JoinFailed".into(); 4]));
        world.assert_state(Phase::Running, 0, 0);
        let ready = &world.status().conditions[0];
        assert!(ready.status == "True" && ready.message.contains("failed to join 4 times"), "{ready:?}");
        assert!(ready.message.ends_with("before it had the job's state. Its last lines:\nno such file"));
        assert!(world.events.iter().any(|event| event.starts_with("JoinFailed") && event.ends_with("file")));
    }
}

#[test]
fn a_newcomer_that_takes_over_the_state_ends_the_back_off_and_its_next_failure_counts() {
    let mut world = growing(2);
    let name = world.name(2);
    world.exit(&name, 1, ExitCause::Own, "");
    world.settle();
    world.job.spec.replicas = 4;
    admit(&mut world, &name);
    world.progress(&name, Activity::Training, true);
    world.settle();
    assert_eq!(world.status().message, "Training with 3 ranks on 3 workers, attempt 1.");
    world.exit(&name, 1, ExitCause::Own, "");
    world.settle();
    world.assert_state(Phase::Failed, 0, 1);
}

#[test]
fn a_newcomer_that_a_job_below_its_minimum_waits_for_does_count() {
    for is_admitted in [false, true] {
        let mut world = World::elastic(2, 2, 0);
        world.remove_pod(&world.name(1));
        world.settle();
        let name = world.name(1);
        if is_admitted {
            admit(&mut world, &name);
        }
        world.exit(&name, 1, ExitCause::Own, "");
        world.settle();
        world.assert_state(Phase::Failed, 0, 1);
    }
}

#[test]
fn a_fixed_size_job_trains_on_while_the_pods_that_it_grows_by_fail_and_back_off() {
    let failed_init = container("fetch", "terminated", json!({"exitCode": 2}));
    for status in [
        json!({"phase": "Failed", "initContainerStatuses": [failed_init]}),
        json!({"phase": "Failed", "reason": "OutOfcpu"}),
    ] {
        let mut world = World { pods_start: false, ..World::running(1, 0) };
        world.job.spec.replicas = 2;
        world.settle();
        let waits = [(); 3].map(|()| {
            let failed_at = world.observed.now;
            world.edit_pod(1, |pod| pod["status"] = status.clone());
            world.settle();
            failed_at.until(world.observed.now).as_secs()
        });
        assert_eq!((waits, world.created.len()), ([1, 2, 4], 5));
        world.assert_state(Phase::Running, 0, 0);
    }
}
