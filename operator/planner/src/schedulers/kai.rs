//! The KAI scheduler.

use serde_json::{Value, json};

use super::interface::{GroupedJob, SiteScheduler, hand_over};
use crate::objects::ResourceKind;

pub struct Kai;

impl SiteScheduler for Kai {
    fn kind(&self) -> ResourceKind {
        ResourceKind::pod_group("scheduling.run.ai", "v2alpha2")
    }

    fn enrol(&self, pod: &mut Value, gang: &GroupedJob<'_>) {
        hand_over(pod, "kai-scheduler");
        let metadata = &mut pod["metadata"];
        metadata["labels"]["kai.scheduler/queue"] = json!(gang.job.spec.queue());
        metadata["annotations"]["pod-group-name"] = json!(gang.group.name);
        // KAI would put the pods in a group of its own making, with a minimum of 1.
        metadata["annotations"]["kai.scheduler/skip-podgrouper"] = json!("true");
    }

    fn group_spec(&self, gang: &GroupedJob<'_>) -> Option<Value> {
        // KAI evicts all of a group that stays under its minimum for a minute, and the state with them.
        // The field that turns this off is refused before v0.17.
        Some(json!({
            "minMember": if gang.holds_state { 1 } else { gang.min_members() },
            "queue": gang.job.spec.queue(),
            "priorityClassName": gang.priority_class(),
        }))
    }
}
