//! The gang schedulers that a site may have, and what each wants to be told. A new one needs a file
//! here, a line in [`find`] and a variant of [`Scheduler`].

mod coscheduling;
mod interface;
mod kai;
pub mod kueue;
mod volcano;

pub use interface::{GroupedJob, SiteScheduler, is_default};
pub use kueue::is_in_open_group as is_in_open_kueue_group;
use roundel_api::Scheduler;

pub fn find(scheduler: Scheduler) -> Option<&'static dyn SiteScheduler> {
    match scheduler {
        Scheduler::Default => None,
        Scheduler::Volcano => Some(&volcano::Volcano),
        Scheduler::Kai => Some(&kai::Kai),
        Scheduler::Coscheduling => Some(&coscheduling::Coscheduling),
        Scheduler::Kueue => Some(&kueue::Kueue),
    }
}
