//! A job's policy closes its ports to others, and opens nothing that the site has closed.

use super::*;

fn isolated(ports: Value) -> World {
    let mut world = World::new(2, 0);
    world.job.metadata.namespace = Some("team".into());
    world.installation.isolates_jobs = true;
    world.job.spec.template["spec"]["containers"][0]["ports"] = ports;
    world
}

fn ingress(world: &World) -> Option<Value> {
    Some(world.plan().actions.network_policy?.object?["spec"]["ingress"].take())
}

fn peers() -> Value {
    json!({"from": [{"podSelector": {"matchLabels": {"roundel.dev/job": "net"}}}]})
}

fn apply_own_policy(world: &mut World) {
    let policy = world.plan().actions.network_policy.unwrap();
    let mut object = policy.object.unwrap();
    object["metadata"]["namespace"] = json!("team");
    world.observed.network_policies.push(serde_json::from_value(object).unwrap());
}

fn add_site_policy(world: &mut World, labels: Value, direction: &str) {
    let spec = json!({"podSelector": {"matchLabels": labels}, "policyTypes": [direction]});
    world.observed.network_policies.push(serde_json::from_value(json!({"spec": spec})).unwrap());
}

#[test]
fn only_peers_get_in_but_for_the_ports_that_old_and_new_pods_declare() {
    assert_eq!(ingress(&isolated(Value::Null)), Some(json!([peers()])));
    let mut world = isolated(json!([{"containerPort": 6006}]));
    world.settle();
    world.job.spec.template["spec"]["containers"][0]["ports"] =
        json!([{"containerPort": 9, "protocol": "UDP"}]);
    let ports = json!([{"port": 9, "protocol": "UDP"}, {"port": 6006, "protocol": "TCP"}]);
    assert_eq!(ingress(&world), Some(json!([peers(), {"ports": ports}])));
}

#[test]
fn workers_that_the_site_has_closed_get_no_policy() {
    for (labels, direction, gets_one) in [
        (json!({}), "Ingress", false),
        (json!({"roundel.dev/job": "net"}), "Ingress", false),
        (json!({"app": "database"}), "Ingress", true),
        (json!({}), "Egress", true),
    ] {
        let mut world = isolated(Value::Null);
        add_site_policy(&mut world, labels, direction);
        assert_eq!(ingress(&world).is_some(), gets_one);
    }
}

#[test]
fn a_later_policy_of_the_site_closes_the_declared_ports_and_cuts_no_peer_off() {
    let mut world = isolated(json!([{"containerPort": 6006}]));
    apply_own_policy(&mut world);
    add_site_policy(&mut world, json!({}), "Ingress");
    assert_eq!(ingress(&world), Some(json!([peers()])));
}

#[test]
fn peers_on_the_hosts_network_are_never_shut_out() {
    let mut world = isolated(Value::Null);
    apply_own_policy(&mut world);
    world.job.spec.template["spec"]["hostNetwork"] = json!(true);
    assert_eq!(ingress(&world), Some(json!([peers(), {}])));
    world.observed.network_policies.clear();
    assert_eq!(ingress(&world), None);
}

#[test]
fn a_job_keeps_the_egress_rules_that_it_was_given() {
    let mut world = isolated(Value::Null);
    world.installation.worker_egress = Some(Vec::new());
    apply_own_policy(&mut world);
    world.installation.worker_egress = None;
    assert_eq!(ingress(&world), None);
}
