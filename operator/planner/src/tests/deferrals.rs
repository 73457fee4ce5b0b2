//! Stopping all ranks destroys no work, unless the job's owner has ordered that.

use super::*;

fn set_checkpoint(world: &mut World, url: Option<&str>) {
    world.job.spec.checkpoint = url.map(|url| serde_json::from_value(json!({"url": url})).unwrap());
}

/// A fixed-size job at step 40, whose rank 0 saves checkpoints if it has a place for them.
fn training(url: Option<&str>) -> World {
    let mut world = World::new(2, 0);
    set_checkpoint(&mut world, url);
    world.settle();
    rank_0(&mut world).saves_on_stop = url.is_some();
    report_throughput(&mut world, 20, 40, 20);
    world
}

fn rank_0(world: &mut World) -> &mut Process {
    let name = world.membership().members()[0].worker.0.clone();
    &mut world.report(&name).processes[0]
}

fn report_store(world: &mut World, problem: Option<&str>) {
    let now = world.observed.now;
    let checkpoints = &mut rank_0(world).checkpoints;
    checkpoints.problem = problem.map(Into::into);
    checkpoints.tried_at = now;
    world.settle();
}

fn discards(world: &World) -> Vec<&String> {
    world.events.iter().filter(|event| event.starts_with("WorkDiscarded")).collect()
}

#[test]
fn an_edit_that_adds_moves_or_removes_the_checkpoints_waits_for_an_order_to_discard_the_work() {
    let (here, there) = (Some("s3://here"), Some("s3://there"));
    for (before, after) in [(None, here), (here, there), (here, None)] {
        let mut world = training(before);
        rank_0(&mut world).checkpoints.saved = before.map(|_| (40, Timestamp(5)));
        set_checkpoint(&mut world, after);
        world.settle();
        world.assert_says("ChangeDeferred", "suspend the job and resume it");
        assert_eq!((world.created.len(), world.membership().saved_step()), (2, None));

        // A new leader has yet to hear what rank 0 holds.
        let last_report = std::mem::take(&mut world.observed.last_report);
        world.observed.listening_since = world.observed.now;
        assert_eq!(world.plan().state.membership, world.membership());
        world.observed.last_report = last_report;

        world.job.spec.suspend = true;
        world.settle();
        assert_eq!(world.status().phase, Phase::Suspended);
        assert!(matches!(discards(&world)[..], [event] if event.contains("discards 40 steps")));
    }
}

#[test]
fn a_deferred_edit_takes_effect_when_the_job_restarts_anyway() {
    let mut world = training(None);
    set_checkpoint(&mut world, Some("s3://here"));
    world.settle();
    world.remove_pod(&world.name(1));
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert!(world.observed.pods.values().all(|pod| json!(pod).to_string().contains("s3://here")));
}

#[test]
fn a_job_whose_checkpoints_fail_is_neither_suspended_nor_edited_until_one_is_saved() {
    let changes: [fn(&mut World); 3] = [
        |world| world.job.spec.suspend = true,
        |world| world.job.spec.replicas = 1,
        |world| world.job.spec.template["metadata"] = json!({"labels": {"edition": "second"}}),
    ];
    for change in changes {
        let mut world = training(Some("s3://here"));
        report_store(&mut world, Some("The disk is full."));
        change(&mut world);
        world.settle();
        world.assert_says("ChangeDeferred", "The disk is full.");
        assert_eq!(
            (world.membership().stage(), world.observed.pods.len(), world.created.len()),
            (Stage::Running, 2, 2)
        );
        report_store(&mut world, None);
        assert!(matches!(world.membership().stage(), Stage::Stopping { .. }) && discards(&world).is_empty());
    }
}

#[test]
fn rank_0_keeps_its_pod_and_holds_up_the_restart_for_as_long_as_it_saves() {
    let mut world = training(Some("s3://here"));
    let holder = world.name(0);
    world.job.spec.suspend = true;
    world.settle();
    world.observed.now = world.observed.now + Duration::from_secs(3600);
    report_store(&mut world, Some("The disk is full."));
    world.assert_says("CheckpointFailed", "Rank 0 stays");
    assert_eq!(world.observed.pods.keys().collect::<Vec<_>>(), [&holder]);
    let last_report = std::mem::take(&mut world.observed.last_report);
    world.observed.listening_since = world.observed.now;
    assert_eq!(world.plan().actions.delete, [""; 0]);
    world.observed.last_report = last_report;
    world.job.spec.suspend = false;
    world.settle();
    world.assert_state(Phase::Restarting, 0, 0);
    rank_0(&mut world).saves_on_stop = false;
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert!(!world.observed.pods.contains_key(&holder) && world.status().incidents.is_empty());
}

#[test]
fn an_elastic_job_that_is_given_checkpoints_and_suspended_first_hands_its_state_on() {
    let mut world = World::elastic(1, 1, 0);
    set_checkpoint(&mut world, Some("s3://here"));
    world.job.spec.suspend = true;
    world.settle();
    world.assert_says("ChangeDeferred", "use the new spec.checkpoint");
    let successor = world.name(0);
    for (activity, synced) in [(Activity::Waiting, false), (Activity::Training, true)] {
        assert_eq!(world.status().phase, Phase::Running);
        world.progress(&successor, activity, synced);
        world.settle();
    }
    assert_eq!(world.status().phase, Phase::Suspended);
}

#[test]
fn a_deletion_says_how_many_steps_it_costs() {
    let mut world = training(Some("s3://here"));
    let note = |world: &World| deletion_event(&world.state()).map(|event| event.note);
    assert!(note(&world).unwrap().contains("with no checkpoint. That discards 40 steps"));
    for (saved, words) in [(30, Some("discards 10 steps")), (40, None)] {
        rank_0(&mut world).checkpoints.saved = Some((saved, Timestamp(saved)));
        world.turn();
        assert_eq!(note(&world).map(|note| note.contains(words.unwrap())), words.map(|_| true));
    }
}

#[test]
fn a_fixed_size_job_with_the_only_copy_of_its_state_is_neither_edited_nor_resized() {
    let changes: [fn(&mut World); 2] = [
        |world| world.job.spec.replicas = 3,
        |world| world.job.spec.template["metadata"] = json!({"labels": {"edition": "second"}}),
    ];
    for change in changes {
        let mut world = training(None);
        for index in 0..2 {
            world.progress(&world.name(index), Activity::Training, true);
        }
        change(&mut world);
        world.settle();
        world.assert_says("ChangeDeferred", "no checkpoint");
        assert_eq!((world.status().restarts, world.created.len()), (0, 2));
    }
}
