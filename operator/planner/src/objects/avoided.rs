//! The node affinity that steers a pod away from some nodes.

use serde_json::{Value, json};

use super::edit::append;

/// Only a preference, because Karpenter starts no node for a pod with `matchFields` in a required term.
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
