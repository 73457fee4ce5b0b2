//! The queue on the default scheduler, and groups on a site's.

use super::*;

fn wanting(name: &str, pod: Value) -> World {
    let mut world = World { pods_start: false, ..World::new(2, 0) };
    world.job.metadata.name = Some(name.into());
    let spec = &mut world.job.spec.template["spec"];
    spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
    pod.as_object().unwrap().iter().for_each(|(key, value)| spec[key] = value.clone());
    world
}

fn entry(world: &World) -> Option<QueueEntry> {
    QueueEntry::of(&world.job, &world.state())
}

/// Plans until the job has been admitted, while no time passes.
fn await_admission(world: &mut World) {
    for _ in 0..4 {
        world.turn();
    }
}

fn place(world: &mut World, index: usize) {
    world.edit_pod(index, |pod| pod["spec"]["nodeName"] = json!("node1"));
}

/// Each job sees the others' entries, for so many seconds.
fn compete(worlds: &mut [World], seconds: u64) {
    for _ in 0..seconds {
        for own in 0..worlds.len() {
            let others = worlds
                .iter()
                .enumerate()
                .filter(|(other, world)| *other != own && world.job.status.is_some());
            worlds[own].observed.competitors = others.filter_map(|(_, world)| entry(world)).collect();
            worlds[own].observed.now = worlds[own].observed.now + Duration::from_secs(1);
            worlds[own].turn();
        }
    }
}

#[test]
fn only_gangs_that_could_share_nodes_wait_for_each_other() {
    let zones = |zones: &[&str]| {
        let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "In", "values": zones}]}]);
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    };
    let mut holder = wanting("holder", json!({"nodeSelector": {"zone": "a"}}));
    await_admission(&mut holder);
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
        world.observed.competitors.extend(entry(&holder));
        world.settle();
        let held = world.plan().actions.ungate.is_empty()
            && json!(world.observed.pods).to_string().contains("roundel.dev/gang");
        assert_eq!((held, world.status().conditions[0].reason == "WaitingForTurn"), (waits, waits), "{pod}");
    }
}

#[test]
fn gangs_that_claim_devices_wait_for_each_other() {
    let claiming = json!({"containers": [{"name": "train"}], "resourceClaims": [{"name": "gpus"}]});
    let (mut holder, mut late) = (wanting("holder", claiming.clone()), wanting("late", claiming));
    await_admission(&mut holder);
    late.observed.competitors.extend(entry(&holder));
    late.settle();
    late.assert_says("WaitingForTurn", "is being placed");
}

#[test]
fn a_gang_that_cannot_be_placed_holds_up_another_for_under_30_s_and_keeps_its_pods() {
    let mut worlds = ["huge", "tiny"].map(|name| wanting(name, json!({})));
    compete(&mut worlds, 20);
    worlds[1].assert_says("WaitingForTurn", "is being placed");
    compete(&mut worlds, 10);
    assert_eq!(worlds[1].plan().actions.ungate.len(), 2);
    compete(&mut worlds, 1000);
    assert!(worlds.iter().all(|world| world.created.len() == 2 && entry(world).unwrap().is_admitted()));
}

#[test]
fn of_two_gangs_that_each_hold_some_nodes_the_later_gives_way() {
    let mut worlds = ["earlier", "later"].map(|name| wanting(name, json!({})));
    compete(&mut worlds, 60);
    place(&mut worlds[1], 0);
    compete(&mut worlds, 60);
    assert_eq!(worlds[1].observed.pods.len(), 2);
    place(&mut worlds[0], 0);
    compete(&mut worlds, 2);
    worlds[1].assert_says("GangReleased", "an earlier gang needs their nodes");
    assert_eq!((worlds[0].observed.pods.len(), worlds[1].observed.pods.len()), (2, 0));
}

#[test]
fn nodes_are_held_for_the_timeout_which_is_cut_short_only_for_another_namespace() {
    for (namespace, seconds) in [(None, 900), (Some("other"), 60)] {
        let mut worlds = ["holder", "late"].map(|name| wanting(name, json!({})));
        worlds[0].installation.max_placement_timeout = Some(Duration::from_secs(60));
        worlds[1].job.metadata.namespace = namespace.map(String::from);
        compete(&mut worlds, 5);
        place(&mut worlds[0], 0);
        compete(&mut worlds, seconds);
        worlds[0].assert_says("GangReleased", &format!("Only 1 of 2 workers were placed in {seconds} s"));
        assert!(worlds[0].observed.pods.is_empty() && worlds[0].status().incidents.is_empty());
    }
}

#[test]
fn a_gang_whose_replacement_finds_no_node_gives_up_the_others_in_time() {
    let mut world = World { pods_start: true, ..wanting("net", json!({})) };
    world.settle();
    world.pods_start = false;
    world.remove_pod(&world.name(1));
    world.settle();
    let unplaced = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    world.edit_pod(1, |pod| pod["status"] = json!({"conditions": [unplaced]}));
    let survivor = world.name(0);
    world.settle();
    assert!(world.events.iter().any(|event| event.ends_with("Only 1 of 2 workers were placed in 900 s.")));
    assert!(!world.observed.pods.contains_key(&survivor));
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
    world.observed.last_report.remove(&WorkerId(name.clone()));
    world.edit_pod(1, |pod| {
        pod["metadata"]["deletionTimestamp"] = json!(end);
        pod["status"]["conditions"] =
            json!([{"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvicted"}]);
    });
    for _ in 0..5 {
        world.turn();
    }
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
    assert_eq!((group(&world), world.created.len(), world.plan().actions.close.len()), (first, 3, 0));
}

#[test]
fn under_kueue_a_pod_that_never_ends_costs_a_new_group() {
    let mut world = under_kueue();
    let (first, old) = (group(&world), preempt(&mut world));
    world.settle();
    world.assert_state(Phase::Running, 1, 0);
    assert!(group(&world) != first && world.created.len() == 4 && world.plan().actions.close == [old]);
}

#[test]
fn kueues_label_on_the_job_queues_it_as_one_group() {
    let mut world = World::new(2, 0);
    world.job.metadata.labels = Some([("kueue.x-k8s.io/queue-name".into(), "research".into())].into());
    world.settle();
    let labels = &json!(world.observed.pods[&world.name(1)])["metadata"]["labels"];
    assert_eq!(labels["kueue.x-k8s.io/queue-name"], "research");
    assert_eq!(labels["kueue.x-k8s.io/pod-group-name"], group(&world));
}

#[test]
fn under_kai_the_survivors_of_an_elastic_job_are_a_whole_group() {
    let mut world = World::new(3, 0);
    world.job.spec.min_replicas = Some(2);
    world.job.spec.scheduling = serde_json::from_value(json!({"scheduler": "KAI", "queue": "a"})).unwrap();
    world.settle();
    let minimum =
        |world: &World| world.plan().actions.pod_group.unwrap().object.unwrap()["spec"]["minMember"].take();
    assert_eq!(minimum(&world), 2);
    world.progress(&world.name(0), Activity::Training, true);
    world.settle();
    assert_eq!(minimum(&world), 1);
}

#[test]
fn autoscalers_may_move_only_a_job_that_loses_nothing_by_it() {
    let checkpoint = json!({"url": "s3://bucket"});
    for (min_replicas, checkpoint, do_not_disrupt, safe_to_evict) in [
        (None, &checkpoint, json!("true"), "false"),
        (Some(1), &Value::Null, json!("true"), "false"),
        (Some(1), &checkpoint, Value::Null, "true"),
    ] {
        let mut world = World::new(1, 0);
        world.job.spec.min_replicas = min_replicas;
        world.job.spec.checkpoint = serde_json::from_value(checkpoint.clone()).unwrap();
        world.settle();
        let annotations = &json!(world.observed.pods[&world.name(0)])["metadata"]["annotations"];
        assert_eq!(annotations["karpenter.sh/do-not-disrupt"], do_not_disrupt);
        assert_eq!(annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"], safe_to_evict);
    }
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

#[test]
fn a_pod_that_never_ends_does_not_hold_its_replacement_to_its_zone() {
    for topology_key in [None, Some("zone")] {
        let mut world = World::new(1, 0);
        world.job.spec.scheduling = serde_json::from_value(json!({"topologyKey": topology_key})).unwrap();
        world.settle();
        let (stuck, end) = (world.name(0), clock::time(world.observed.now));
        world.observed.last_report.clear();
        world.edit_pod(0, |pod| pod["metadata"]["deletionTimestamp"] = json!(end));
        assert!(world.plan().actions.unlabel.is_empty());
        world.settle();
        assert_eq!(world.plan().actions.unlabel, topology_key.map(|_| stuck).as_slice());
    }
}
