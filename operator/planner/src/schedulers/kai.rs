use serde_json::{Value, json};

use super::{Gang, Kind, SiteScheduler, hand_over};

pub struct Kai;

impl SiteScheduler for Kai {
    fn kind(&self) -> Kind {
        Kind::pod_group("scheduling.run.ai", "v2alpha2")
    }

    fn enrol(&self, pod: &mut Value, gang: &Gang<'_>) {
        hand_over(pod, "kai-scheduler");
        let metadata = &mut pod["metadata"];
        metadata["labels"]["kai.scheduler/queue"] = json!(gang.job.spec.queue());
        metadata["annotations"]["pod-group-name"] = json!(gang.group.name);
        // KAI would put the pods in a group of its own making, with a minimum of 1.
        metadata["annotations"]["kai.scheduler/skip-podgrouper"] = json!("true");
    }

    fn group_spec(&self, gang: &Gang<'_>) -> Option<Value> {
        // KAI evicts all of a group that stays under its minimum for a minute, and the state with them.
        // The field that turns this off is refused before v0.17.
        let rendezvous = gang.job.status.as_ref().and_then(|status| status.rendezvous.as_ref());
        let holds_state =
            rendezvous.and_then(|known| known.elastic.as_ref()).is_some_and(|elastic| elastic.active);
        Some(json!({
            "minMember": if holds_state { 1 } else { gang.least() },
            "queue": gang.job.spec.queue(),
            "priorityClassName": gang.priority_class(),
        }))
    }
}
