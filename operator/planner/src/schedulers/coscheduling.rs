use serde_json::{Value, json};

use super::{Gang, Kind, SiteScheduler, hand_over};

pub struct Coscheduling;

impl SiteScheduler for Coscheduling {
    fn kind(&self) -> Kind {
        Kind::pod_group("scheduling.x-k8s.io", "v1alpha1")
    }

    fn enrol(&self, pod: &mut Value, gang: &Gang<'_>) {
        // Some sites build the plugin into the default scheduler, so a template may ask for that.
        if pod["spec"]["schedulerName"] != "default-scheduler" {
            hand_over(pod, "scheduler-plugins-scheduler");
        }
        pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = json!(gang.group.name);
    }

    fn group_spec(&self, gang: &Gang<'_>) -> Option<Value> {
        Some(json!({"minMember": gang.least(), "minResources": gang.least_resources()}))
    }
}
