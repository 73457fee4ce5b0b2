//! An elastic job whose workers are replaced never loses the last one with the state.

use super::*;

/// A cluster with room for so many pods, whose scripts follow their orders.
struct Pool {
    world: World,
    capacity: usize,
    /// The fewest workers that have had the state at any time.
    fewest: usize,
}

impl Pool {
    fn new(replicas: u32, min_replicas: u32, capacity: usize) -> Self {
        let world = World { pods_start: false, ..World::elastic(replicas, min_replicas, 0) };
        Self { world, capacity, fewest: replicas as usize }
    }

    fn set_image(&mut self, image: &str) {
        self.world.job.spec.template["spec"]["containers"][0]["image"] = json!(image);
    }

    fn image(&self, name: &str) -> String {
        json!(self.world.observed.pods[name])["spec"]["containers"][0]["image"].as_str().unwrap().into()
    }

    /// The image of each member.
    fn images(&self) -> Vec<String> {
        self.world.membership().members().iter().map(|member| self.image(&member.worker.0)).collect()
    }

    fn schedule(&mut self, name: &str) {
        let placed = self.world.observed.pods.values().filter(|pod| pod_status::node(pod).is_some()).count();
        let image = self.image(name);
        if placed >= self.capacity || image == "huge" {
            let unplaced = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
            return self.world.edit_named(name, |pod| pod["status"] = json!({"conditions": [unplaced]}));
        }
        let waiting = container("train", "waiting", json!({"reason": "ImagePullBackOff"}));
        self.world.edit_named(name, |pod| {
            pod["spec"]["nodeName"] = json!("node2");
            pod["status"] =
                json!({"containerStatuses": [if image == "typo" { waiting } else { running("train") }]});
        });
        if image != "typo" {
            let report = Arc::new(Report::idle(Host { address: [192, 0, 2, 2].into(), ports: vec![1] }));
            self.world
                .observed
                .last_report
                .insert(WorkerId(name.into()), LastReport { report, connected: true });
        }
    }

    /// Runs for five minutes.
    fn run(&mut self) {
        for _ in 0..150 {
            self.world.observed.now = self.world.observed.now + Duration::from_secs(2);
            self.world.turn();
            let pods = self.world.observed.pods.clone();
            for name in pods.keys().filter(|name| pod_status::node(&pods[*name]).is_none()) {
                self.schedule(name);
            }
            let membership = self.world.membership();
            for WorkerId(name) in membership.joiners().iter().map(|joiner| &joiner.worker) {
                self.world.progress(name, Activity::Waiting, false);
            }
            let mut holders = 0;
            for WorkerId(name) in membership.members().iter().map(|member| &member.worker) {
                assert!(pods.contains_key(name), "the member {name} was deleted");
                if self.image(name) == "misfit" {
                    self.world.exit(name, 1, ExitCause::Own, "the state does not fit");
                } else {
                    holders += usize::from(self.world.report(name).processes[0].progress.unwrap().synced);
                    self.world.progress(name, Activity::Training, true);
                }
            }
            self.fewest = self.fewest.min(holders);
            assert!(
                membership.members().len() <= self.world.job.spec.max_replicas.unwrap_or(u32::MAX) as usize
            );
        }
        self.world.assert_state(Phase::Running, 0, 0);
    }

    fn assert_waits(&self, reason: &str, words: &str) {
        let ready = &self.world.status().conditions[0];
        assert!(
            ready.status == "False" && ready.reason == reason && ready.message.contains(words),
            "{ready:?}"
        );
    }
}

#[test]
fn an_edit_rolls_through_with_room_to_spare_and_on_a_full_pool() {
    for (capacity, most, fewest) in [(16, None, 8), (9, None, 6), (8, None, 6), (16, Some(8), 1)] {
        let mut pool = Pool::new(8, 2, capacity);
        pool.world.job.spec.max_replicas = most;
        pool.set_image("new");
        pool.run();
        assert_eq!(pool.images(), ["new"; 8], "with room for {capacity}");
        assert!(pool.fewest >= fewest, "only {} held the state with room for {capacity}", pool.fewest);
        let status = pool.world.status();
        assert_eq!(
            (pool.world.observed.pods.len(), pool.world.state().rollout, status.incidents.len()),
            (8, None, 0)
        );
        assert_eq!(status.conditions[0].status, "True");
    }
}

#[test]
fn broken_new_pods_cost_one_worker_at_most_and_the_status_says_why() {
    for (image, reason, words) in [
        ("typo", "ImagePullFailed", "cannot pull the image"),
        ("huge", "Unschedulable", "has no node"),
        ("misfit", "ReplacingWorkers", "the state does not fit"),
    ] {
        for (capacity, most) in [(4, None), (8, None), (8, Some(4))] {
            let mut pool = Pool::new(4, 1, capacity);
            pool.world.job.spec.max_replicas = most;
            pool.set_image(image);
            pool.run();
            assert!(pool.fewest >= 3, "{image} left {} with room for {capacity}", pool.fewest);
            let reason = if image == "misfit" && capacity == 4 { "Unschedulable" } else { reason };
            pool.assert_waits(reason, "old workers will train on");
            pool.assert_waits(reason, words);
            pool.set_image("mended");
            pool.run();
            pool.run();
            assert_eq!(pool.images(), ["mended"; 4]);
        }
    }
}

#[test]
fn a_rollout_never_takes_a_job_under_its_minimum_and_says_what_would_help() {
    let mut pool = Pool::new(2, 2, 2);
    pool.set_image("new");
    pool.run();
    assert_eq!(pool.images(), ["stock"; 2]);
    pool.assert_waits("Unschedulable", "Add room, or lower minReplicas.");
    pool.world.job.spec.min_replicas = Some(1);
    pool.run();
    assert_eq!(pool.images(), ["new"; 2]);
}

#[test]
fn a_full_quota_is_rolled_through_too() {
    let mut world = World::elastic(3, 1, 0);
    let last = world.name(2);
    world.job.spec.template["metadata"] = json!({"labels": {"edition": "second"}});
    world.job.status = Some(world.plan().status);
    for (is_over_quota, given_up) in [(false, vec![]), (true, vec![last])] {
        world.observed.pod_rejection = Some(PodRejection { message: String::new(), is_over_quota });
        assert_eq!(world.plan().actions.delete, given_up);
    }
}

#[test]
fn an_edit_that_is_reverted_leaves_the_old_workers_in_place() {
    let mut pool = Pool::new(2, 2, 4);
    let pods = pool.world.status().pods.clone();
    for image in ["typo", "stock"] {
        pool.set_image(image);
        pool.run();
    }
    assert_eq!((&pool.world.status().pods, pool.world.observed.pods.len()), (&pods, 2));
    assert_eq!(
        (pool.world.membership().membership_id(), pool.world.status().conditions[0].status.as_str()),
        (MembershipId(1), "True")
    );
}

#[test]
fn a_drain_taint_waits_for_the_successor_and_can_be_called_off() {
    let mut pool = Pool::new(2, 1, 2);
    let pods = pool.world.status().pods.clone();
    pool.world.observed.draining_nodes.insert("node1".into(), "consolidating".into());
    pool.run();
    pool.assert_waits("Unschedulable", "2 old workers will train on");
    pool.world.observed.draining_nodes.clear();
    pool.run();
    assert_eq!(pool.world.status().pods, pods);

    pool.world.edit_pod(0, |pod| {
        pod["metadata"]["annotations"].as_object_mut().unwrap().remove("roundel.dev/hands-over-on-drain");
    });
    pool.world.observed.draining_nodes.insert("node1".into(), "consolidating".into());
    pool.capacity = 4;
    pool.run();
    let kept = pods.iter().map(|entry| pool.world.observed.pods.contains_key(&entry.name));
    assert_eq!((kept.collect::<Vec<_>>(), pool.fewest), (vec![true, false], 2));
}

#[test]
fn a_successor_that_lands_on_an_avoided_node_is_named_and_its_replacement_rules_the_node_out() {
    let mut pool = Pool::new(2, 1, 4);
    let time = clock::time(pool.world.observed.now);
    let failure = json!({"time": time, "reason": "WorkerFailed", "message": "", "pod": "gone", "node": "node2", "exitCode": 1});
    let incidents = serde_json::from_value(json!([failure, failure, failure])).unwrap();
    pool.world.job.status = Some(render(&pool.world.job, &State { incidents, ..pool.world.state() }));
    pool.set_image("new");
    for _ in 0..3 {
        pool.world.turn();
    }
    let first = pool.world.name(0);
    pool.schedule(&first);
    pool.world.edit_named(&first, |pod| pod["spec"]["nodeName"] = json!("node1"));
    let second = pool.world.name(1);
    pool.schedule(&second);
    pool.world.edit_named(&second, |pod| pod["metadata"]["creationTimestamp"] = json!(time));
    pool.world.turn();
    pool.assert_waits(
        "ReplacingWorkers",
        &format!("Pod {second} does not join, because workers keep failing on its node node2"),
    );
    assert_eq!(pool.images().len(), 2);

    let mut affinity_after_a_minute = || {
        pool.world.observed.now = pool.world.observed.now + Duration::from_secs(60);
        let before = pool.world.name(1);
        pool.world.turn();
        let (name, created) = (pool.world.name(1), clock::time(pool.world.observed.now));
        assert_ne!(name, before);
        pool.world.edit_named(&name, |pod| pod["metadata"]["creationTimestamp"] = json!(created));
        json!(pool.world.observed.pods[&name])["spec"]["affinity"]["nodeAffinity"].clone()
    };
    let elsewhere =
        json!({"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["node2"]}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}});
    assert_eq!(affinity_after_a_minute(), required);
    // That pod has found no node, so the next is one for which an autoscaler can add one.
    let preferred = json!([{"weight": 100, "preference": elsewhere}]);
    assert_eq!(
        affinity_after_a_minute(),
        json!({"preferredDuringSchedulingIgnoredDuringExecution": preferred})
    );
}

#[test]
fn a_spot_notice_ends_the_last_holder_only_to_make_it_save() {
    for checkpoint in [json!(null), json!({"url": "s3://bucket"})] {
        let mut world = World::new(1, 0);
        world.job.spec.checkpoint = serde_json::from_value(checkpoint.clone()).unwrap();
        world.job.spec.min_replicas = Some(1);
        world.settle();
        world.progress(&world.name(0), Activity::Training, true);
        world.settle();
        world.observed.terminating_nodes.insert("node1".into(), "reclaimed".into());
        let plan = world.plan();
        assert_eq!(
            (plan.actions.create.len(), plan.actions.delete.len()),
            (1, usize::from(!checkpoint.is_null()))
        );
    }
}

#[test]
fn workers_with_no_checkpoint_cannot_be_evicted_but_hand_over_on_a_drain_unless_their_owner_objects() {
    const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
    for (own, annotation, hands_over) in
        [(None, "true", true), (Some("true"), "true", false), (Some("false"), "false", true)]
    {
        let mut world = World::new(1, 0);
        world.job.spec.min_replicas = Some(1);
        if let Some(own) = own {
            world.job.spec.template["metadata"] = json!({"annotations": {DO_NOT_DISRUPT: own}});
        }
        world.settle();
        let old = world.name(0);
        world.progress(&old, Activity::Training, true);
        world.settle();
        assert_eq!(json!(world.observed.pods[&old])["metadata"]["annotations"][DO_NOT_DISRUPT], annotation);

        world.observed.draining_nodes.insert("node1".into(), "consolidating".into());
        let mut pool = Pool { world: World { pods_start: false, ..world }, capacity: 2, fewest: 1 };
        pool.run();
        assert_eq!((!pool.world.observed.pods.contains_key(&old), pool.fewest), (hands_over, 1), "{own:?}");
    }
}

#[test]
fn a_worker_that_was_made_without_the_default_against_eviction_is_not_outdated() {
    let mut world = World::elastic(1, 1, 0);
    world.edit_pod(0, |pod| {
        let annotations = pod["metadata"]["annotations"].as_object_mut().unwrap();
        annotations
            .retain(|key, _| !key.ends_with("do-not-disrupt") && !key.ends_with("hands-over-on-drain"));
    });
    assert_eq!(world.plan().change, Change::None);
}
