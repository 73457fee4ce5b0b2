//! What a pod says to the scheduler, and to the cluster's service meshes.

use kube::ResourceExt;
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

use super::edit::{append, default};

/// Holds a pod back until it is its gang's turn.
pub const GANG_GATE: &str = "roundel.dev/gang";
/// Keeps Karpenter from removing the pod's node of its own accord.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

pub(super) fn gate(pod: &mut Value) {
    append(&mut pod["spec"]["schedulingGates"], [json!({"name": GANG_GATE})]);
}

/// The first pod may go anywhere, because it matches its own term.
pub(super) fn pack(spec: &mut Value, job: &HorovodJob, topology_key: &str) {
    let term =
        json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {JOB_LABEL: job.name_any()}}});
    append(&mut spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"], [term]);
}

/// To repack a fixed-size job restarts it. An elastic one can move, but only checkpoints make that safe
/// when all its nodes are emptied at once.
pub(super) fn guide_autoscalers(metadata: &mut Value, job: &HorovodJob) {
    let (is_elastic, annotations) = (job.spec.min_replicas.is_some(), &mut metadata["annotations"]);
    let can_move = is_elastic && job.spec.checkpoint.is_some();
    default(&mut annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"], json!(can_move.to_string()));
    if !is_elastic {
        default(&mut annotations[DO_NOT_DISRUPT], json!("true"));
    }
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
