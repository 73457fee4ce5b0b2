//! The Volcano scheduler.

use serde_json::{Value, json};

use super::interface::{GroupedJob, SiteScheduler, hand_over};
use crate::objects::ResourceKind;

pub struct Volcano;

impl SiteScheduler for Volcano {
    fn kind(&self) -> ResourceKind {
        ResourceKind::pod_group("scheduling.volcano.sh", "v1beta1")
    }

    fn enrol(&self, pod: &mut Value, gang: &GroupedJob<'_>) {
        hand_over(pod, "volcano");
        pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = json!(gang.group.name);
    }

    fn group_spec(&self, gang: &GroupedJob<'_>) -> Option<Value> {
        Some(json!({
            "minMember": gang.min_members(),
            "minResources": with_quota_names(gang.min_resources()),
            "queue": gang.job.spec.queue(),
            "priorityClassName": gang.priority_class(),
        }))
    }
}

/// Volcano's `resourcequota` plugin matches by name, and a quota says `requests.cpu` more often than `cpu`.
fn with_quota_names(resources: Value) -> Value {
    let amounts = resources.as_object().into_iter().flatten();
    amounts
        .flat_map(|(name, amount)| {
            [name.clone(), format!("requests.{name}")].map(|name| (name, amount.clone()))
        })
        .collect()
}
