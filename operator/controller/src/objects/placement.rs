//! What a pod says to the scheduler, and to the cluster's service meshes.

use kube::ResourceExt;
use roundel_api::{HorovodJob, JOB_LABEL};
use serde_json::{Value, json};

use super::edit::append;

/// Holds a pod back until it is its gang's turn.
pub const GANG_GATE: &str = "roundel.dev/gang";

pub(super) fn gate(pod: &mut Value) {
    append(&mut pod["spec"]["schedulingGates"], [json!({"name": GANG_GATE})]);
}

/// The first pod may go anywhere, because it matches its own term.
pub(super) fn pack(spec: &mut Value, job: &HorovodJob, topology_key: &str) {
    let term =
        json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {JOB_LABEL: job.name_any()}}});
    append(&mut spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"], [term]);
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
