//! Who may connect to a job's workers. Policies only add up: the first that selects a pod closes it,
//! and each further one opens it more. So where the site has a policy of its own, Roundel's opens nothing.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use roundel_api::{HorovodJob, WorkerPod};
use serde_json::{Value, json};

use crate::installation::Installation;
use crate::job_key::JobKey;
use crate::objects::{OwnedResource, PodTemplate};
use crate::observed::Observed;

/// `None` leaves the job with the policy that it has, if any.
pub fn desired(
    job: &HorovodJob,
    template: Option<&PodTemplate>,
    installation: &Installation,
    observed: &Observed,
) -> Option<OwnedResource> {
    if let Some(egress) = &installation.worker_egress {
        return Some(OwnedResource::network_policy(job, None, Some(egress)));
    }
    let key = JobKey::of(job);
    let policies = || observed.network_policies.iter().map(|policy| &**policy);
    let own = policies().find(|policy| JobKey::owning(*policy).as_ref() == Some(&key));
    // A job that was given egress rules may still depend on them.
    if !installation.isolates_jobs || own.is_some_and(|own| restricts(own, "Egress")) {
        return None;
    }
    // The policy comes before the pods, and after an edit the old pods may differ from the next.
    let next = template?.pod(&WorkerPod { index: 0, name: String::new() });
    let pods = || observed.pods.values().map(|pod| &**pod);
    let next_labels = serde_json::from_value(next["metadata"]["labels"].clone()).ok()?;
    let is_closed_by_site = policies()
        .filter(|policy| JobKey::owning(*policy).is_none() && restricts(policy, "Ingress"))
        .any(|policy| selects_any(policy, pods().map(Pod::labels).chain([&next_labels])));
    if is_closed_by_site {
        // To take a policy away would cut the workers off from each other.
        return own.map(|_| OwnedResource::network_policy(job, None, None));
    }
    let is_on_host = |pod: &Pod| pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
    if next["spec"]["hostNetwork"] == true || pods().any(is_on_host) {
        // No selector matches a peer that has its node's address, so every caller must be let in.
        return own.map(|_| OwnedResource::network_policy(job, Some(json!({})), None));
    }
    let ports: BTreeSet<_> = ports_of_template(&next["spec"]).chain(pods().flat_map(ports_of_pod)).collect();
    let ports: Vec<_> =
        ports.iter().map(|(port, protocol)| json!({"port": port, "protocol": protocol})).collect();
    // A rule with no ports would open them all.
    let to_anyone = (!ports.is_empty()).then(|| json!({"ports": ports}));
    Some(OwnedResource::network_policy(job, to_anyone, None))
}

/// The API server fills `policyTypes` in.
fn restricts(policy: &NetworkPolicy, direction: &str) -> bool {
    policy.spec.iter().flat_map(|spec| spec.policy_types.iter().flatten()).any(|each| each == direction)
}

fn selects_any<'a>(
    policy: &NetworkPolicy,
    mut pods: impl Iterator<Item = &'a BTreeMap<String, String>>,
) -> bool {
    let selector = policy.spec.as_ref().and_then(|spec| spec.pod_selector.clone()).unwrap_or_default();
    Selector::try_from(selector).map_or(true, |selector| pods.any(|labels| selector.matches(labels)))
}

fn ports_of_template(spec: &Value) -> impl Iterator<Item = (i64, &str)> {
    let containers = ["containers", "initContainers"].into_iter().filter_map(|field| spec[field].as_array());
    let ports = containers.flatten().filter_map(|container| container["ports"].as_array()).flatten();
    ports.filter_map(|port| {
        Some((port["containerPort"].as_i64()?, port["protocol"].as_str().unwrap_or("TCP")))
    })
}

/// A pod's ports include those of sidecars that admission has added.
fn ports_of_pod(pod: &Pod) -> impl Iterator<Item = (i64, &str)> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let ports = containers.flat_map(|container| container.ports.iter().flatten());
    ports.map(|port| (port.container_port.into(), port.protocol.as_deref().unwrap_or("TCP")))
}
