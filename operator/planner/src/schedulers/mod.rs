//! The gang schedulers that a site may have, and what each wants to be told.

mod coscheduling;
mod kai;
pub mod kueue;
mod resources;
mod volcano;

pub use resources::thousandths;
use roundel_api::{HorovodJob, PodGroup, Scheduler};
use serde_json::Value;

use crate::objects::Kind;

pub trait SiteScheduler: Sync {
    /// The resource in which it keeps a gang. If the cluster lacks that, it is not installed.
    fn kind(&self) -> Kind;

    /// Makes `pod` one of the gang.
    fn enrol(&self, pod: &mut Value, gang: &Gang<'_>);

    /// The spec of the gang's resource, unless the scheduler makes that itself. Nulls are left out.
    fn group_spec(&self, gang: &Gang<'_>) -> Option<Value>;
}

pub fn find(scheduler: Scheduler) -> Option<&'static dyn SiteScheduler> {
    match scheduler {
        Scheduler::Default => None,
        Scheduler::Volcano => Some(&volcano::Volcano),
        Scheduler::Kai => Some(&kai::Kai),
        Scheduler::Coscheduling => Some(&coscheduling::Coscheduling),
        Scheduler::Kueue => Some(&kueue::Kueue),
    }
}

pub struct Gang<'a> {
    pub job: &'a HorovodJob,
    pub group: &'a PodGroup,
}

impl Gang<'_> {
    fn least(&self) -> u32 {
        self.job.spec.least_workers()
    }

    fn least_resources(&self) -> Value {
        resources::of_pods(&self.job.spec.template["spec"], self.least())
    }

    fn priority_class(&self) -> &Value {
        &self.job.spec.template["spec"]["priorityClassName"]
    }
}

/// A site may run its scheduler under another name, which the template then gives.
fn hand_over(pod: &mut Value, usual_name: &str) {
    let name = &mut pod["spec"]["schedulerName"];
    if is_default(name) {
        *name = usual_name.into();
    }
}

pub fn is_default(scheduler_name: &Value) -> bool {
    scheduler_name.as_str().is_none_or(|name| ["", "default-scheduler"].contains(&name))
}
