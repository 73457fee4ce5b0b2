//! A protected trainer restarts only at sizes that keep its global batch, and with a worker that has its snapshot.

use super::*;

/// All members' trainers say that they have the snapshot, and can go on at `sizes`.
fn protect(world: &mut World, sizes: &[u32]) {
    let attempt = world.membership().attempt();
    for member in world.membership().members() {
        let report = world.report(&member.worker.0);
        report.protection.sizes = sizes.into();
        report.protection.snapshot_attempt = attempt;
        report.processes[0].is_protected = true;
    }
}

fn protected(replicas: u32, sizes: &[u32]) -> World {
    let mut world = World::new(replicas, 3);
    world.job.spec.min_replicas = Some(1);
    world.settle();
    protect(&mut world, sizes);
    world.settle();
    world
}

fn members(world: &World) -> Vec<String> {
    world.membership().members().iter().map(|member| member.worker.0.clone()).collect()
}

fn condition(world: &World) -> String {
    let found = world.status().conditions.iter().find(|condition| condition.type_ == "Protected").unwrap();
    format!("{}: {}", found.status, found.message)
}

#[test]
fn a_size_that_would_change_the_batch_leaves_a_worker_waiting_until_a_better_one_is_there() {
    let mut world = protected(2, &[1, 2, 4]);
    assert!(condition(&world).starts_with("True") && condition(&world).ends_with("1, 2, 4."));
    let first = (world.membership().attempt(), members(&world));

    world.job.spec.replicas = 3;
    world.settle();
    assert_eq!((world.membership().attempt(), members(&world)), first);
    assert!(world.status().message.contains("leaves 1 worker waiting"));

    world.job.spec.replicas = 4;
    world.settle();
    assert_eq!((members(&world).len(), world.status().failures), (4, 0));
    assert!(!world.events.iter().any(|event| event.starts_with("WorkDiscarded")));
}

#[test]
fn a_first_attempt_of_the_wrong_size_is_restarted_at_no_cost() {
    let world = protected(3, &[1, 2, 4]);
    assert_eq!((members(&world).len(), world.status().failures), (2, 0));
}

#[test]
fn a_worker_with_the_snapshot_goes_before_a_new_one() {
    let mut world = protected(2, &[1]);
    let holder = world.name(1);
    world.report(&holder).protection.snapshot_attempt = world.membership().attempt();
    let lost = world.name(0);
    world.remove_pod(&lost);
    world.settle();
    assert_eq!(members(&world), [holder]);
}

#[test]
fn an_edit_waits_while_the_snapshots_are_the_only_copies() {
    let mut world = protected(2, &[1, 2]);
    world.job.spec.template["spec"]["containers"][0]["image"] = json!("another");
    world.settle();
    world.assert_says("ChangeDeferred", "suspend the job and resume it");
}

#[test]
fn an_obstacle_is_a_condition_and_one_warning() {
    let mut world = World::running(2, 0);
    world.report(&world.name(0)).protection.obstacle = Some("it uses DeepSpeed.".into());
    world.settle();
    assert!(
        condition(&world).starts_with("False") && condition(&world).ends_with("because it uses DeepSpeed.")
    );
    assert_eq!(world.events.iter().filter(|event| event.starts_with("Unprotected")).count(), 1);
}
