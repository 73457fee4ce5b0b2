//! What each of a site's gang schedulers must provide, and what it is given.

use roundel_api::HorovodJob;
use serde_json::Value;

use crate::objects::{ResourceKind, total_requests};
use crate::state::PodGroup;

pub trait SiteScheduler: Sync {
    /// The resource in which it keeps a gang. If the cluster lacks that, it is not installed.
    fn kind(&self) -> ResourceKind;

    /// Makes `pod` one of the gang.
    fn enrol(&self, pod: &mut Value, gang: &GroupedJob<'_>);

    /// The spec of the gang's resource, unless the scheduler makes that itself. Nulls are left out.
    fn group_spec(&self, gang: &GroupedJob<'_>) -> Option<Value>;
}

/// A job, and the group that its pods are in.
pub struct GroupedJob<'a> {
    pub job: &'a HorovodJob,
    pub group: &'a PodGroup,
    /// Whether the job's script is in `elastic.run`, so that its pods hold state.
    pub holds_state: bool,
}

impl GroupedJob<'_> {
    pub(super) fn min_members(&self) -> u32 {
        self.job.spec.min_workers()
    }

    pub(super) fn min_resources(&self) -> Value {
        total_requests(&self.job.spec.template["spec"], self.min_members())
    }

    pub(super) fn priority_class(&self) -> &Value {
        &self.job.spec.template["spec"]["priorityClassName"]
    }
}

/// A site may run its scheduler under another name, which the template then gives.
pub(super) fn hand_over(pod: &mut Value, usual_name: &str) {
    let name = &mut pod["spec"]["schedulerName"];
    if is_default(name) {
        *name = usual_name.into();
    }
}

pub fn is_default(scheduler_name: &Value) -> bool {
    scheduler_name.as_str().is_none_or(|name| ["", "default-scheduler"].contains(&name))
}
