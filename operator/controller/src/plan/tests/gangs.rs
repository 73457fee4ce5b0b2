//! Turns on the default scheduler, and groups on a site's.

use super::*;

fn wanting(name: &str, pod: Value) -> World {
    let mut world = World { pods_start: false, ..World::new(2, 0) };
    world.job.metadata.name = Some(name.into());
    let spec = &mut world.job.spec.template["spec"];
    spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
    pod.as_object().unwrap().iter().for_each(|(key, value)| spec[key] = value.clone());
    world
}

fn claim(world: &World) -> Option<Claim> {
    Claim::of(&world.job, world.status().gang.as_ref()?)
}

#[test]
fn only_gangs_that_could_share_nodes_wait_for_each_other() {
    let zones = |zones: &[&str]| {
        let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "In", "values": zones}]}]);
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    };
    let mut holder = wanting("holder", json!({"nodeSelector": {"zone": "a"}}));
    holder.settle();
    let containers = |resources| json!({"containers": [{"name": "train", "resources": resources}]});
    for (pod, waits) in [
        (json!({}), true),
        (zones(&["a", "b"]), true),
        (zones(&["b", "c"]), false),
        (json!({"nodeSelector": {"zone": "b"}}), false),
        (json!({"schedulerName": "volcano"}), false),
        (containers(json!({"requests": {"cpu": 1}})), false),
        (containers(json!({})), false),
    ] {
        let mut world = wanting("late", pod.clone());
        world.observed.rivals.extend(claim(&holder));
        world.settle();
        let held = world.plan().ungate.is_empty()
            && json!(world.observed.pods).to_string().contains("roundel.dev/gang");
        assert_eq!((held, world.status().conditions[0].reason == "WaitingForTurn"), (waits, waits), "{pod}");
    }
}

#[test]
fn gangs_that_claim_devices_wait_for_each_other() {
    let claiming = json!({"containers": [{"name": "train"}], "resourceClaims": [{"name": "gpus"}]});
    let (mut holder, mut late) = (wanting("holder", claiming.clone()), wanting("late", claiming));
    (0..4).for_each(|_| _ = holder.turn());
    late.observed.rivals.extend(claim(&holder));
    late.settle();
    late.assert_says("WaitingForTurn", "is being placed");
}

#[test]
fn a_gang_with_no_node_keeps_its_pods_until_another_waits() {
    let (mut holder, mut late) = (wanting("holder", json!({})), wanting("late", json!({})));
    holder.settle();
    let pod = holder.name(0);
    assert!(claim(&holder).unwrap().has_turn && holder.observed.now.0 > 1_900_000);
    late.observed.rivals.extend(claim(&holder));
    late.settle();
    holder.observed.rivals.extend(claim(&late));
    holder.turn();
    holder.assert_says("GangReleased", "Only 0 of 2 workers were placed in 900 s");
    assert!(
        holder.observed.pods.is_empty() && holder.status().incidents.is_empty() && claim(&holder).is_none()
    );
    holder.observed.rivals.clear();
    holder.settle();
    assert!(holder.name(0) != pod && claim(&holder).unwrap().has_turn);
}

#[test]
fn two_gangs_that_never_fit_cannot_keep_a_younger_one_out() {
    let mut worlds = ["a", "b", "younger"].map(|name| wanting(name, json!({})));
    worlds[2].job.metadata.creation_timestamp = Some(clock::time(Moment(1_000_000)));
    let mut turns = Vec::new();
    for now in (1_000_000..4_000_000).step_by(5000).map(Moment) {
        for own in 0..worlds.len() {
            let others = worlds
                .iter()
                .enumerate()
                .filter(|(other, world)| *other != own && world.job.status.is_some());
            worlds[own].observed.rivals = others.filter_map(|(_, world)| claim(world)).collect();
            worlds[own].observed.now = now;
            worlds[own].turn();
            turns.extend(claim(&worlds[own]).filter(|claim| claim.has_turn).map(|claim| claim.job.name));
        }
    }
    turns.dedup();
    assert_eq!(turns, ["a", "b", "younger", "a"]);
}

#[test]
fn a_turn_is_cut_short_only_for_another_namespace() {
    for (namespace, reason) in [(None, "WaitingForWorkers"), (Some("other"), "GangReleased")] {
        let (mut holder, mut late) = (wanting("holder", json!({})), wanting("late", json!({})));
        holder.installation.longest_turn = Some(Duration::from_secs(60));
        (0..4).for_each(|_| _ = holder.turn());
        late.job.metadata.namespace = namespace.map(String::from);
        late.observed.rivals.extend(claim(&holder));
        late.settle();
        holder.observed.rivals.extend(claim(&late));
        holder.observed.now = holder.observed.now + Duration::from_secs(61);
        holder.turn();
        assert_eq!(holder.status().conditions[0].reason, reason);
    }
}

fn under_kueue() -> World {
    let mut world = World::new(2, 0);
    world.job.metadata.namespace = Some("team".into());
    world.job.spec.scheduling = serde_json::from_value(json!({"scheduler": "Kueue", "queue": "a"})).unwrap();
    world.settle();
    world
}

fn group(world: &World) -> String {
    world.status().pod_group.as_ref().unwrap().name.clone()
}

/// Kueue preempts the second pod. Returns that pod's name.
fn preempt(world: &mut World) -> String {
    let (name, end) = (world.name(1), clock::time(world.observed.now));
    world.observed.heard.remove(&WorkerId(name.clone()));
    world.edit_pod(1, |pod| {
        pod["metadata"]["deletionTimestamp"] = json!(end);
        pod["status"]["conditions"] =
            json!([{"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvicted"}]);
    });
    (0..5).for_each(|_| _ = world.turn());
    name
}

#[test]
fn under_kueue_a_replacement_waits_until_the_old_pod_has_failed() {
    let mut world = under_kueue();
    let (first, old) = (group(&world), preempt(&mut world));
    world.assert_says("Unschedulable", &format!("no replacement for pod {old}"));
    assert_eq!(world.created.len(), 2);
    Arc::make_mut(world.observed.pods.get_mut(&old).unwrap()).status.as_mut().unwrap().phase =
        Some("Failed".into());
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert!(world.status().incidents[0].message.contains("WorkloadEvicted"));
    assert_eq!((group(&world), world.created.len(), world.plan().close.len()), (first, 3, 0));
}

#[test]
fn under_kueue_a_pod_that_never_ends_costs_a_new_group() {
    let mut world = under_kueue();
    let (first, old) = (group(&world), preempt(&mut world));
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert!(group(&world) != first && world.created.len() == 4 && world.plan().close == [old]);
}

#[test]
fn a_pod_that_no_scheduler_looks_at_is_reported() {
    let mut world = World::pending(json!({}));
    let made = clock::time(world.observed.now);
    world.edit_pod(0, |pod| {
        (pod["metadata"]["creationTimestamp"], pod["spec"]["schedulerName"]) = (json!(made), json!("volcano"))
    });
    world.settle();
    world.assert_says("Unschedulable", "the scheduler volcano has not said why");
}
