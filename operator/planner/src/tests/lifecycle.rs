//! A job from its first pods to its end.

use super::*;

#[test]
fn a_job_at_rest_causes_no_writes_even_for_an_upgraded_operator() {
    let mut world = World::running(3, 0);
    world.observed.now = world.observed.now + Duration::from_secs(86_400);
    (world.observed.listening_since, world.installation.runtime_image) = (world.observed.now, "new".into());
    world.observed.last_report.clear();
    let plan = world.plan();
    assert_eq!((&plan.status, plan.status.workers.as_str()), (world.status(), "3/3"));
    assert!(
        plan.actions.create.is_empty()
            && plan.actions.delete.is_empty()
            && plan.actions.events.is_empty()
            && !plan.actions.create_service
    );
}

#[test]
fn a_stale_cache_neither_renames_nor_deletes_pods() {
    let mut world = World::new(2, 0);
    let first = world.plan();
    world.job.status = Some(first.status);
    assert_eq!(world.plan().actions.create, first.actions.create);

    world.settle();
    let stale_job = world.job.clone();
    world.observed.pods.remove(&world.name(0));
    world.settle();
    world.job = stale_job;
    assert_eq!(world.plan().actions.delete, [""; 0]);
}

#[test]
fn a_failed_process_is_restarted_in_place() {
    let mut world = World::running(3, 1);
    world.exit(&world.name(1), 3, ExitCause::Own, "boom");
    world.settle();
    world.assert_state(Phase::Running, 1, 1);
    assert_eq!(world.created.len(), 3);
}

#[test]
fn the_failure_names_the_first_rank_its_code_and_a_bounded_end_of_its_output() {
    let mut world = World::running(3, 0);
    world.exit(&world.name(0), 1, ExitCause::PeerLost, "lost rank 2");
    world.exit(&world.name(2), 3, ExitCause::Own, &("é\n".repeat(100_000) + "ValueError: bad"));
    world.settle();
    world.assert_state(Phase::Failed, 0, 1);
    let message = &world.status().message;
    assert!(
        message.contains(&format!("Rank 2 (pod {} on node node1) exited with code 3.", world.name(2))),
        "{message}"
    );
    assert!(message.ends_with("é\nValueError: bad") && message.lines().count() == 21);
    assert_eq!(
        world.status().conditions.iter().map(|each| &each.type_[..]).collect::<Vec<_>>(),
        ["Ready", "Failed", "Stalled"]
    );
}

#[test]
fn an_oom_kill_of_the_whole_container_counts_once_per_attempt_and_keeps_its_pod() {
    let mut world = World::running(2, 2);
    for _ in 0..3 {
        world.exit(&world.name(0), 1, ExitCause::PeerLost, "");
        world.observed.last_report.remove(&WorkerId(world.name(1)));
        world.turn();
        world.end_container(1, "Failed", json!({"exitCode": 137, "reason": "OOMKilled"}));
        world.settle();
    }
    world.assert_state(Phase::Failed, 2, 3);
    assert!(world.status().message.contains("exited with code 137 (OOMKilled)"));
    assert!(world.status().incidents.iter().all(|incident| world.observed.pods.contains_key(&incident.pod)));
}

#[test]
fn no_way_of_losing_a_pod_costs_a_retry_or_completes_the_job() {
    let ways: [fn(&mut World); 6] = [
        |world| _ = world.observed.pods.remove(&world.name(0)),
        |world| world.edit_pod(0, |pod| pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z")),
        |world| {
            let name = world.name(0);
            world.report(&name).leaving = true;
            world.turn();
            world.remove_pod(&name);
        },
        |world| world.end_container(0, "Failed", json!({"exitCode": 255, "reason": "Unknown"})),
        |world| {
            world.end_container(0, "Succeeded", json!({"exitCode": 0}));
            world.edit_pod(0, |pod| pod["status"]["reason"] = json!("Terminated"));
        },
        |world| {
            world.end_container(0, "Failed", json!({"exitCode": 137}));
            let disruption =
                json!({"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"});
            world.edit_pod(0, |pod| pod["status"]["conditions"] = json!([disruption]));
        },
    ];
    for lose in ways {
        let mut world = World::running(3, 0);
        let lost = world.name(0);
        world.exit(&lost, 0, ExitCause::Own, "");
        lose(&mut world);
        world.settle();
        world.assert_state(Phase::Running, 1, 0);
        assert_ne!(world.name(0), lost);
        let told = format!("WorkerLost: Rank 0 (pod {lost} on node node1) was lost");
        assert_eq!(
            world.events.iter().filter(|event| event.starts_with(&told)).count(),
            1,
            "{:?}",
            world.events
        );
    }
}

#[test]
fn each_wait_shows_its_cause() {
    let waiting = |reason, message| json!({"containerStatuses": [container("train", "waiting", json!({"reason": reason, "message": message}))]});
    let unplaced = json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}]});
    for (pod_status, reason, words) in [
        (unplaced, "Unschedulable", "Insufficient nvidia.com/gpu"),
        (waiting("ImagePullBackOff", "not found"), "ImagePullFailed", "the image stock: not found"),
        (waiting("CreateContainerConfigError", "no secret"), "ContainerFailed", "no secret"),
        (
            json!({"phase": "Running", "containerStatuses": [running("train")]}),
            "OperatorUnreachable",
            "NetworkPolicy",
        ),
    ] {
        let mut world = World::pending(pod_status);
        world.settle();
        world.assert_says(reason, words);
        world.assert_state(Phase::Pending, 0, 0);
    }
}

#[test]
fn a_pod_out_of_touch_is_told_from_one_that_trusts_a_lost_ca() {
    let mut world = World::running(1, 0);
    world.observed.last_report.values_mut().for_each(|last_report| last_report.connected = false);
    world.settle();
    world.assert_says("OperatorUnreachable", "its node node1 is up");
    world.installation.ca_pem = "another".into();
    world.settle();
    world.assert_says("OperatorNotTrusted", "CA Secret has been replaced");
}

#[test]
fn a_failing_init_container_uses_up_the_retries() {
    let failed = container("fetch", "terminated", json!({"exitCode": 2, "message": "no such bucket\n"}));
    let pod_status = json!({"phase": "Failed", "initContainerStatuses": [failed]});
    let mut world = World::pending(pod_status.clone());
    world.settle();
    world.assert_state(Phase::Pending, 0, 1);
    world.edit_pod(0, |pod| pod["status"] = pod_status);
    world.settle();
    world.assert_says(
        "BackoffLimitExceeded",
        "code 2 (in init container fetch). Its last lines:\nno such bucket",
    );
}

#[test]
fn a_change_of_size_or_template_restarts_the_job_at_no_cost() {
    let mut world = World::running(3, 0);
    for (replicas, phase, restarts) in
        [(2, Phase::Running, 1), (0, Phase::Paused, 1), (4, Phase::Running, 2), (5, Phase::Running, 3)]
    {
        world.job.spec.replicas = replicas;
        world.settle();
        world.assert_state(phase, restarts, 0);
        assert_eq!(world.observed.pods.len(), replicas as usize);
    }
    world.job.spec.template["spec"]["containers"][0]["image"] = json!("mended");
    world.settle();
    world.assert_state(Phase::Running, 4, 0);
    assert!(world.observed.pods.values().all(|pod| json!(pod)["spec"]["containers"][0]["image"] == "mended"));
    assert_eq!(world.status().incidents, []);
}

#[test]
fn a_finished_job_frees_its_pods_and_stays_finished() {
    let mut world = World::running(3, 0);
    for index in 0..3 {
        world.exit(&world.name(index), 0, ExitCause::Own, "");
    }
    world.turn();
    world.turn();
    world.end_container(0, "Succeeded", json!({"exitCode": 0}));
    let ended = container("train", "terminated", json!({"exitCode": 0}));
    world.edit_pod(1, |pod| pod["status"]["containerStatuses"] = json!([running("mesh-proxy"), ended]));
    world.turn();
    assert_eq!(world.terminated, [world.name(1)]);
    world.settle();
    assert_eq!(world.terminated, [world.name(1), world.name(2)]);

    world.observed.pods.clear();
    world.job.spec.replicas = 5;
    world.settle();
    world.assert_state(Phase::Complete, 0, 0);
    assert_eq!(world.created.len(), 3);
}

#[test]
fn a_job_that_finishes_before_the_kubelet_reports_keeps_its_pod() {
    let mut world = World::running(1, 0);
    world.edit_pod(0, |pod| pod["status"] = json!({"phase": "Pending"}));
    world.exit(&world.name(0), 0, ExitCause::Own, "");
    world.turn();
    world.turn();
    assert_eq!((world.status().phase, world.observed.pods.len()), (Phase::Complete, 1));
}

#[test]
fn the_rank_that_cannot_get_through_is_named_before_the_one_that_waits_for_it() {
    let mut world = World::running(2, 0);
    world.report(&world.name(0)).processes[0].connect_problem = Some(ConnectProblem::Absent("waits".into()));
    world.settle();
    world.assert_says("WaitingForRank", "Rank 0");
    world.report(&world.name(1)).processes[0].connect_problem =
        Some(ConnectProblem::Unreachable("is blocked".into()));
    world.settle();
    world.assert_says("PeerUnreachable", "Rank 1");
}

#[test]
fn without_injection_the_images_own_agent_runs() {
    let mut world = World::new(1, 0);
    world.job.spec.runtime.inject = false;
    world.settle();
    let spec = json!(world.observed.pods[&world.name(0)].spec);
    assert_eq!(spec["containers"][0]["command"][0], "roundel-agent");
    assert!(spec["initContainers"].is_null() && !spec.to_string().contains("ROUNDEL_PYTHON_PATH"));
}

#[test]
fn the_first_matching_rule_of_the_failure_policy_decides() {
    let rule = |action, operator, values: &[i32]| json!({"action": action, "onExitCodes": {"operator": operator, "values": values}});
    let mut world = World::running(2, 5);
    let rules = [rule("Ignore", "In", &[75]), rule("FailJob", "NotIn", &[1, 137])];
    world.job.spec.pod_failure_policy = serde_json::from_value(json!({"rules": rules})).unwrap();
    for (code, phase, restarts, failures) in
        [(75, Phase::Running, 1, 0), (137, Phase::Running, 2, 1), (42, Phase::Failed, 2, 2)]
    {
        world.exit(&world.name(0), 9, ExitCause::PeerLost, "");
        world.exit(&world.name(1), code, ExitCause::Own, "");
        world.settle();
        world.assert_state(phase, restarts, failures);
    }
    world.assert_says("PodFailurePolicy", "exited with code 42");
}

#[test]
fn goodput_leaves_out_a_suspension_and_a_standstill_has_no_rate() {
    let mut world = World::running(2, 0);
    report_throughput(&mut world, 100, 160, 80);
    let progress = world.status().progress.clone().unwrap();
    assert_eq!((progress.step, progress.steps_per_second, progress.goodput), (160, 2.0, 0.8));
    report_throughput(&mut world, 1, 162, 81);
    assert_eq!(world.status().progress, Some(progress), "reports that come too fast are not stored");
    world.settle();
    world.settle();
    assert_eq!(world.status().progress.as_ref().unwrap().steps_per_second, 0.0);

    world.job.spec.suspend = true;
    world.settle();
    let before = world.status().progress.clone().unwrap();
    assert_eq!((world.status().phase, world.observed.pods.len()), (Phase::Suspended, 0));
    (world.job.spec.suspend, world.observed.now) = (false, world.observed.now + Duration::from_secs(86_400));
    world.settle();
    report_throughput(&mut world, 10, 151, 75);
    let after = world.status().progress.clone().unwrap();
    assert_eq!((after.elapsed_seconds - before.elapsed_seconds, after.steps_lost), (10.0, before.step - 150));
}

#[test]
fn the_first_step_of_a_membership_does_not_set_the_rate() {
    let mut world = World::running(2, 0);
    report_throughput(&mut world, 100, 500, 100);
    let rate = |world: &World| world.status().progress.as_ref().unwrap().steps_per_second;
    assert_eq!(rate(&world), 5.0);
    report_throughput(&mut world, 5, 510, 105);
    assert_eq!(rate(&world), 2.0);
}

#[test]
fn scaling_down_takes_pods_with_no_node_and_then_those_on_terminating_nodes() {
    let mut world = World::running(4, 0);
    let names = [0, 1, 2, 3].map(|index| world.name(index));
    world.edit_pod(0, |pod| pod["spec"]["nodeName"] = json!("spot"));
    world.edit_pod(1, |pod| pod["spec"]["nodeName"] = Value::Null);
    world.observed.terminating_nodes.insert("spot".into(), "reclaimed".into());
    for (replicas, gone) in [(3, &names[1..2]), (2, &names[..2])] {
        world.job.spec.replicas = replicas;
        assert_eq!(world.plan().actions.delete, gone);
    }
}

#[test]
fn a_taint_stays_the_cause_once_the_pod_is_on_its_way_out() {
    for (deleted, signalled) in [(false, false), (true, false), (false, true)] {
        let mut world = World::new(2, 0);
        world.job.spec.min_replicas = Some(1);
        world.settle();
        let training =
            ElasticStatus { membership_id: MembershipId(1), activity: Activity::Training, synced: true };
        for index in 0..2 {
            world.report(&world.name(index)).processes[0].progress = Some(training);
        }
        world.turn();
        world.observed.terminating_nodes.insert("spot".into(), "reclaimed".into());
        world.report(&world.name(1)).leaving = signalled;
        world.edit_pod(1, |pod| {
            pod["spec"]["nodeName"] = json!("spot");
            pod["metadata"]["deletionTimestamp"] = json!(deleted.then_some("1970-01-01T00:20:00Z"));
        });
        let message = &world.plan().status.incidents[0].message;
        assert!(message.ends_with("was lost: its node got the taint reclaimed."), "{message}");
    }
}

#[test]
fn a_failing_node_is_barred_only_while_the_job_can_train_without_it() {
    let mut world = World::running(2, 9);
    world.job.spec.min_replicas = Some(1);
    world.edit_pod(1, |pod| pod["spec"]["nodeName"] = json!("bad"));
    let culprit = world.name(1);
    for failure in 0..3 {
        world.pods_start = failure < 2;
        world.exit(&culprit, 1, ExitCause::Own, "");
        while world.status().failures == failure || (failure < 2 && world.status().phase != Phase::Running) {
            world.observed.now = world.turn().unwrap();
        }
        world.turn();
    }
    while !world.observed.pods.contains_key(&world.name(1)) || world.name(1) == culprit {
        world.observed.now = world.turn().unwrap();
    }
    let barred = world.name(1);
    let affinity = json!(world.observed.pods[&barred].spec)["affinity"].to_string();
    assert!(affinity.contains("preferredDuringScheduling") && !affinity.contains("required"), "{affinity}");
    assert_eq!(world.events.iter().filter(|event| event.starts_with("NodeAvoided")).count(), 1);

    // The other worker trains, and the scheduler finds room only on the bad node.
    while world.status().phase != Phase::Running {
        world.observed.now = world.turn().unwrap();
    }
    world.turn();
    world.progress(&world.name(0), Activity::Training, true);
    let created_at = clock::time(world.observed.now);
    world.edit_pod(1, |pod| pod["metadata"]["creationTimestamp"] = json!(created_at));
    let report = Arc::new(Report::idle(Host { address: [192, 0, 2, 1].into(), ports: vec![99] }));
    world.observed.last_report.insert(WorkerId(barred.clone()), LastReport { report, connected: true });
    world.edit_pod(1, |pod| pod["spec"]["nodeName"] = json!("bad"));
    let is_admitted = |world: &World| world.membership().everyone().any(|member| member.worker.0 == barred);
    let mut needy = World { job: world.job.clone(), observed: world.observed.clone(), ..World::new(2, 9) };
    let landed_at = world.observed.now;
    while world.name(1) == barred {
        world.observed.now = world.turn().unwrap();
        assert!(!is_admitted(&world));
    }
    assert!((59..=60).contains(&landed_at.until(world.observed.now).as_secs()));
    needy.job.spec.min_replicas = Some(2);
    needy.settle();
    assert!(is_admitted(&needy));
}

#[test]
fn a_suspension_stops_the_deadline_and_a_resume_starts_it_afresh() {
    let mut world = World::running(1, 0);
    (world.job.spec.active_deadline_seconds, world.job.spec.suspend) = (Some(100), true);
    world.settle();
    (world.job.spec.suspend, world.observed.now) = (false, Timestamp(9_000_000));
    world.settle();
    let failed = world.status().conditions.iter().find(|condition| condition.type_ == "Failed").unwrap();
    assert_eq!(
        (failed.reason.as_str(), clock::from_kubernetes(failed.last_transition_time.0)),
        ("DeadlineExceeded", Timestamp(9_100_000))
    );
}
