//! Success means that every rank has finished, and that the state has a place that outlives the pods.

use super::*;

#[test]
fn a_lost_rank_is_forgiven_and_recorded_only_after_elastic_run_has_returned() {
    for (activity, phase, restarts) in
        [(Activity::Training, Phase::Running, 1), (Activity::Left, Phase::Complete, 0)]
    {
        let mut world = World::elastic(2, 1, 0);
        world.progress(&world.name(0), activity, true);
        world.exit(&world.name(0), 0, ExitCause::Own, "");
        world.settle();
        world.remove_pod(&world.name(1));
        world.settle();
        world.assert_state(phase, restarts, 0);
        assert_eq!((world.reasons(), world.status().incidents[0].rank), (vec!["WorkerLost".into()], Some(1)));
        assert_eq!(world.status().message.contains("It lost 1 worker"), phase == Phase::Complete);
    }
}

#[test]
fn a_job_whose_first_checkpoint_fails_is_not_ready_until_one_is_saved() {
    let mut world = World::new(1, 0);
    world.job.spec.checkpoint = serde_json::from_value(json!({"url": "s3://bucket"})).unwrap();
    world.settle();
    for (problem, tried_at) in [(Some("Access is denied."), 1), (None, 2)] {
        let checkpoints = &mut world.report(&world.name(0)).processes[0].checkpoints;
        checkpoints.problem = problem.map(Into::into);
        checkpoints.tried_at = Timestamp(tried_at);
        world.settle();
        match problem {
            Some(problem) => world.assert_says("CheckpointFailed", problem),
            None => assert_eq!(world.status().conditions[0].status, "True"),
        }
    }
}

#[test]
fn checkpoints_are_refused_a_place_that_dies_with_its_pod() {
    let claim = json!({"persistentVolumeClaim": {"claimName": "runs"}});
    let by_name = json!({"volume": "runs"});
    let at = |path: &str| json!({"url": format!("file://{path}")});
    for (checkpoint, source, refusal) in [
        (&by_name, &claim, None),
        (&by_name, &json!({"csi": {"driver": "bucket"}}), None),
        (&by_name, &json!({"emptyDir": {}}), Some("is of the kind emptyDir")),
        (&by_name, &json!({"ephemeral": {}}), Some("is of the kind ephemeral")),
        (&by_name, &json!({}), Some("is of the kind emptyDir")),
        (&at("/runs"), &claim, None),
        (&at("/runs/net/"), &claim, None),
        (&at("/runs/net"), &json!({"emptyDir": {}}), Some("is of the kind emptyDir")),
        (&at("/runs/scratch/net"), &claim, Some("\"scratch\" is of the kind emptyDir")),
        (&at("/runs2"), &claim, Some("in no volume")),
        (&at("/runs/../tmp"), &claim, Some("in no volume")),
        (&at("/dev/shm/net"), &claim, Some("is of the kind emptyDir")),
    ] {
        let mut world = World::new(1, 0);
        let mut volume = source.clone();
        volume["name"] = json!("runs");
        let spec = &mut world.job.spec.template["spec"];
        spec["volumes"] = json!([volume, {"name": "scratch", "emptyDir": {}}]);
        spec["containers"][0]["volumeMounts"] = json!([{"name": "runs", "mountPath": "/runs/"}, {"name": "scratch", "mountPath": "/runs/scratch"}]);
        world.job.spec.checkpoint = serde_json::from_value(checkpoint.clone()).unwrap();
        world.settle();
        assert_eq!(world.created.is_empty(), refusal.is_some(), "{checkpoint} on {source}");
        if let Some(words) = refusal {
            world.assert_says("InvalidTemplate", words);
        }
    }
}

#[test]
fn a_named_run_is_the_same_for_every_job_of_its_namespace() {
    let run_ids = |checkpoint: serde_json::Value| {
        ["11111111-a", "22222222-b"].map(|uid| {
            let mut world = World::new(1, 0);
            world.job.metadata.uid = Some(uid.into());
            world.job.spec.checkpoint = serde_json::from_value(checkpoint.clone()).unwrap();
            world.settle();
            world.status().run_id.split_once('.').unwrap().1.to_owned()
        })
    };
    assert_eq!(run_ids(json!({"url": "s3://bucket", "runName": "trial-7"})), ["trial-7"; 2]);
    let [first, second] = run_ids(json!({"url": "s3://bucket"}));
    assert!(first.ends_with(".11111111") && second.ends_with(".22222222"));
}

#[test]
fn an_earlier_run_gets_one_event_and_the_saved_step_reaches_the_workers() {
    let mut world = World::new(1, 0);
    world.job.spec.checkpoint = serde_json::from_value(json!({"url": "s3://bucket"})).unwrap();
    world.settle();
    world.report(&world.name(0)).processes[0].checkpoints.earlier_run = Some("It has saved step 643.".into());
    world.settle();
    world.report(&world.name(0)).processes[0].checkpoints.saved = Some((12, Timestamp(1)));
    world.settle();
    let told = world.events.iter().filter(|event| *event == "EarlierRunFound: It has saved step 643.");
    assert_eq!((told.count(), world.membership().saved_step()), (1, Some(12)));
}

#[test]
fn each_healing_of_replicas_gets_one_event() {
    let mut world = World::running(3, 0);
    for (at, description) in [(Timestamp(1), "Rank 1 differed."), (Timestamp(2), "Rank 2 differed.")] {
        let healing = roundel_membership::Healing { at, description: description.into() };
        world.report(&world.name(0)).processes[0].healing = Some(healing);
        world.settle();
        world.settle();
    }
    let told: Vec<_> = world.events.iter().filter(|event| event.starts_with("ReplicasHealed")).collect();
    assert_eq!(told, ["ReplicasHealed: Rank 1 differed.", "ReplicasHealed: Rank 2 differed."]);
}
