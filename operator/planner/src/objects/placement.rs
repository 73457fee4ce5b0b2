//! What a pod says to the scheduler, to node autoscalers and to the cluster's service meshes.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

use super::edit::{append, default};

/// Holds a pod back until its gang is admitted.
pub const GANG_GATE: &str = "roundel.dev/gang";
/// Keeps Karpenter from removing the pod's node of its own accord.
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// Marks an elastic worker whose `DO_NOT_DISRUPT` is Roundel's default, and not its owner's wish to stay.
const HANDS_OVER_ON_DRAIN: &str = "roundel.dev/hands-over-on-drain";

pub(super) fn gate(pod: &mut Value) {
    append(&mut pod["spec"]["schedulingGates"], [json!({"name": GANG_GATE})]);
}

/// The first pod may go anywhere, because it matches its own term.
pub(super) fn pack(spec: &mut Value, job: &HorovodJob, topology_key: &str) {
    let term =
        json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {JOB_LABEL: job.name_any()}}});
    append(&mut spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"], [term]);
}

/// Steers a pod away from `nodes`. It is only a preference,
/// because Karpenter starts no node for a pod with `matchFields` in a required term.
pub(super) fn prefer_other_nodes(pod: &mut Value, nodes: &[String]) {
    if nodes.is_empty() {
        return;
    }
    let elsewhere = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let fields: Vec<_> = nodes.iter().map(elsewhere).collect();
    append(
        &mut pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"],
        [json!({"weight": 100, "preference": {"matchFields": fields}})],
    );
}

/// To repack a fixed-size job restarts it. An elastic one can move, but only checkpoints make that safe
/// when all its nodes are emptied at once.
pub(super) fn guide_autoscalers(metadata: &mut Value, job: &HorovodJob) {
    let annotations = &mut metadata["annotations"];
    let is_elastic = job.spec.min_replicas.is_some();
    let can_move = is_elastic && job.spec.checkpoint.is_some();
    default(&mut annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"], json!(can_move.to_string()));
    if !can_move && annotations.get(DO_NOT_DISRUPT).is_none_or(Value::is_null) {
        annotations[DO_NOT_DISRUPT] = json!("true");
        if is_elastic {
            annotations[HANDS_OVER_ON_DRAIN] = json!("true");
        }
    }
}

/// Whether the pod's owner wants it to stay on a node that is being drained.
pub fn declines_drains(pod: &Pod) -> bool {
    let is_set = |key| pod.annotations().get(key).is_some_and(|value| value == "true");
    is_set(DO_NOT_DISRUPT) && !is_set(HANDS_OVER_ON_DRAIN)
}

/// A mesh's proxy slows collectives down, and under strict mTLS refuses them.
pub(super) fn opt_out_of_meshes(metadata: &mut Value) {
    for (place, key, value) in
        [("labels", "sidecar.istio.io/inject", "false"), ("annotations", "linkerd.io/inject", "disabled")]
    {
        if metadata["labels"].get(key).or(metadata["annotations"].get(key)).is_none() {
            metadata[place][key] = json!(value);
        }
    }
}
