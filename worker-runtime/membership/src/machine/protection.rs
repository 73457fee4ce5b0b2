//! What the workers' reports say of a protected trainer.

use super::inputs::{Worker, WorkerHealth};
use crate::Report;

pub(super) fn report_of(worker: &Worker) -> Option<&Report> {
    Some(&worker.last_report.as_ref()?.report)
}

/// The numbers of ranks that the job's trainer can go on at, if it is protected. Workers that are on
/// their way out have no say, since their successors may run another script.
pub fn usable_sizes(workers: &[Worker]) -> Option<&[u32]> {
    let present = workers.iter().filter(|worker| worker.health == WorkerHealth::Present);
    let informed = present.filter_map(report_of).filter(|report| !report.protection.sizes.is_empty());
    Some(&informed.max_by_key(|report| report.attempt)?.protection.sizes)
}

/// Whether a protected trainer runs now.
pub(super) fn is_protected(workers: &[Worker]) -> bool {
    workers.iter().filter_map(report_of).any(Report::is_protected)
}
