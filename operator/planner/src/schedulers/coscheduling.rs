//! The coscheduling plugin of scheduler-plugins.

use serde_json::{Value, json};

use super::interface::{GroupedJob, SiteScheduler, hand_over};
use crate::objects::ResourceKind;

pub struct Coscheduling;

impl SiteScheduler for Coscheduling {
    fn kind(&self) -> ResourceKind {
        ResourceKind::pod_group("scheduling.x-k8s.io", "v1alpha1")
    }

    fn enrol(&self, pod: &mut Value, gang: &GroupedJob<'_>) {
        // Some sites build the plugin into the default scheduler, so a template may ask for that.
        if pod["spec"]["schedulerName"] != "default-scheduler" {
            hand_over(pod, "scheduler-plugins-scheduler");
        }
        pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = json!(gang.group.name);
    }

    fn group_spec(&self, gang: &GroupedJob<'_>) -> Option<Value> {
        Some(json!({"minMember": gang.min_members(), "minResources": gang.min_resources()}))
    }
}
