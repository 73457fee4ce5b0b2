//! The node affinity that keeps a pod off some nodes.

use serde_json::{Value, json};

use super::edit::append;

/// Lists the nodes that a pod cannot be placed on.
pub const AVOIDS_ANNOTATION: &str = "roundel.dev/avoids";

#[derive(Default)]
pub struct Avoided {
    pub nodes: Vec<String>,
    /// If not, a pod may still go there for want of another place.
    pub strictly: bool,
}

impl Avoided {
    pub fn annotation(&self) -> Option<String> {
        self.strictly.then(|| self.nodes.join(","))
    }

    pub(super) fn apply_to(&self, pod: &mut Value) {
        if self.nodes.is_empty() {
            return;
        }
        let elsewhere = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
        let fields: Vec<_> = self.nodes.iter().map(elsewhere).collect();
        let affinity = &mut pod["spec"]["affinity"]["nodeAffinity"];
        let Some(annotation) = self.annotation() else {
            let preference = json!({"weight": 100, "preference": {"matchFields": fields}});
            return append(&mut affinity["preferredDuringSchedulingIgnoredDuringExecution"], [preference]);
        };
        // A node needs to match only one term, so each gets the condition.
        match &mut affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"] {
            Value::Array(terms) => {
                terms
                    .iter_mut()
                    .filter(|term| term.is_object())
                    .for_each(|term| append(&mut term["matchFields"], fields.clone()));
            }
            none => *none = json!([{"matchFields": fields}]),
        }
        pod["metadata"]["annotations"][AVOIDS_ANNOTATION] = json!(annotation);
    }
}
