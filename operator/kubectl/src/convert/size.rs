//! Workers and slots, from a launcher's counts of processes.

use roundel_api::MAX_SLOTS;

use super::fields::Fields;
use super::launch::Launch;
use super::report::Report;
use crate::error::{Result, refuse};

#[derive(Clone, Copy)]
struct Size {
    workers: u32,
    slots: u32,
}

impl Size {
    fn ranks(self) -> u32 {
        self.workers.saturating_mul(self.slots)
    }

    /// The size with exactly this many ranks, which the launcher would fill in the same way.
    fn fitted(self, processes: u32, spreads: bool) -> Option<Self> {
        let Self { workers, slots } = self;
        if !spreads && processes <= self.ranks() {
            let slots = slots.min(processes);
            if processes.is_multiple_of(slots) {
                return Some(Self { workers: processes / slots, slots });
            }
        }
        let workers = workers.min(processes);
        processes.is_multiple_of(workers).then(|| Self { workers, slots: processes / workers })
    }
}

pub fn convert(
    workers: Option<u32>,
    slots: Option<u32>,
    launch: &Launch,
    spec: &mut Fields,
    report: &mut Report,
) -> Result<()> {
    let listed = launch.hosts.map(|(hosts, slots)| Size { workers: hosts, slots });
    let slots = launch.per_host.or(listed.map(|size| size.slots)).or(slots).unwrap_or(1);
    if !(1..=MAX_SLOTS).contains(&slots) {
        refuse!("a worker has from 1 to {MAX_SLOTS} slots, not {slots}");
    }
    let processes = launch.processes.or(listed.map(|size| Size { slots, ..size }.ranks()));
    let workers = workers.or(processes.map(|processes| processes.div_ceil(slots))).unwrap_or(1);
    let mut size = Size { workers, slots };
    if let Some(min) = launch.min_processes.or(processes.filter(|_| launch.discovers_hosts)) {
        elastic_range(size, min, launch.max_processes, spec, report);
    } else if let Some(processes) = processes.filter(|processes| *processes != size.ranks()) {
        // The number of ranks sets the batch size, so it is what must stay.
        let start = format!("The launcher starts {processes} processes on {} slots", size.ranks());
        match size.fitted(processes, launch.spreads) {
            Some(fitted) => {
                size = fitted;
                report.note(format!(
                    "{start}, so replicas is {}, and slotsPerWorker {}.",
                    size.workers, size.slots
                ));
            }
            None => report.obstacle(format!(
                "{start}, and every worker of a HorovodJob has equally many. Make -np a multiple of the \
                 workers, or change their number."
            )),
        }
    } else if let (None, Some(flag)) = (processes, &launch.unread_layout) {
        report.obstacle(format!(
            "{flag} decides how many processes start, and convert cannot read that. Add -np."
        ));
    }
    spec.put("replicas", size.workers);
    // Left out, it would follow the number of GPUs.
    spec.put("slotsPerWorker", size.slots);
    Ok(())
}

/// A HorovodJob grows and shrinks by whole workers.
fn elastic_range(size: Size, min: u32, max: Option<u32>, spec: &mut Fields, report: &mut Report) {
    let Size { workers, slots } = size;
    let min_workers = min.div_ceil(slots);
    if min_workers > workers {
        report.obstacle(format!(
            "The job needs {min} processes, and its workers have {} slots. Add workers, or lower --min-np.",
            size.ranks()
        ));
    }
    match max {
        Some(max) if max < min => {
            report.obstacle(format!("--max-np {max} is below the minimum of {min}. Raise it."))
        }
        Some(max) if !max.is_multiple_of(slots) && max < size.ranks() => report.obstacle(format!(
            "--max-np {max} fills a worker only in part. Make it a multiple of its {slots} slots."
        )),
        _ => {}
    }
    spec.put("minReplicas", min_workers);
    spec.put("maxReplicas", max.map(|max| (max / slots).max(min_workers)));
}
