//! A change of the spec that would stop all ranks waits, if that would destroy work which the job's
//! owner means to keep. Only an explicit order discards work, and an Event then says how much.

use std::time::Duration;

use crate::event::{Event, EventType};
use k8s_openapi::api::core::v1::Pod;
use roundel_api::{HorovodJob, HorovodJobStatus, Phase};
use roundel_membership::machine::{MembershipState, Stage, StopCause};
use roundel_membership::{Process, Timestamp};

use super::diagnosis::Obstacle;
use super::report::{counted, event};
use super::{Observed, checkpoints};
use crate::objects::Blueprint;

/// A new leader waits this long for rank 0 to say what it holds.
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);

/// The job runs on as it is.
pub struct Deferral {
    /// The job with the size that it has now.
    pub job: HorovodJob,
    /// Whether outdated pods count as current, because their state cannot be handed on.
    pub keeps_pods: bool,
    pub obstacle: Option<Obstacle>,
    pub recheck_at: Option<Timestamp>,
}

/// Rank 0, which has whatever state the job has.
struct Holder<'a> {
    pod: &'a Pod,
    process: Option<&'a Process>,
}

impl<'a> Holder<'a> {
    fn of(ledger: &MembershipState, observed: &'a Observed) -> Option<Self> {
        let first = ledger.members().first().filter(|_| ledger.stage() == Stage::Running)?;
        let report = observed.last_report.get(&first.worker).map(|last_report| &last_report.report);
        let report = report.filter(|report| report.attempt == ledger.attempt());
        let process = report.and_then(|report| report.processes.first());
        Some(Self { pod: observed.pods.get(&first.worker.0)?, process })
    }

    fn is_synced(&self) -> bool {
        self.process.and_then(|process| process.progress).is_some_and(|progress| progress.synced)
    }

    fn has_work(&self) -> bool {
        self.is_synced()
            || self.process.is_some_and(|process| process.throughput.is_some() || process.saves_on_stop)
    }

    fn keeps_checkpoints(&self) -> bool {
        self.process.is_some_and(|process| process.saves_on_stop || process.checkpoints.tried_at.0 > 0)
    }

    /// Whether a pod of the job's present spec would look for checkpoints where this one has none.
    fn saves_elsewhere(&self, job: &HorovodJob) -> bool {
        checkpoints::saves_elsewhere(self.pod, job)
            .unwrap_or_else(|| self.keeps_checkpoints() != job.spec.checkpoint.is_some())
    }
}

pub fn find(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    blueprint: Option<&Blueprint>,
    observed: &Observed,
) -> Option<Deferral> {
    let holder = Holder::of(ledger, observed)?;
    let adapts = ledger.is_in_elastic_run() && job.spec.min_replicas.is_some();
    let wanted = job.spec.wanted_workers() as usize;
    // While successors join, an elastic job has more members than it wants.
    let size = if adapts { status.pods.len().max(1) } else { ledger.members().len() };
    let is_outdated = blueprint.is_some_and(|blueprint| blueprint.outdates(holder.pod));
    let is_resized = ![size, ledger.initial_workers().unwrap_or(0)].contains(&wanted);
    if wanted > 0 && (adapts || !(is_outdated || is_resized)) {
        return None;
    }
    let defer = |message: Option<String>, recheck_at| {
        let mut job = job.clone();
        job.spec.suspend = false;
        job.spec.replicas = size as u32;
        job.spec.min_replicas = job.spec.min_replicas.map(|least| least.min(size as u32));
        job.spec.max_replicas = job.spec.max_replicas.map(|most| most.max(size as u32));
        let obstacle = message.map(|message| Obstacle::new("ChangeDeferred", message));
        Some(Deferral { job, keeps_pods: !adapts, obstacle, recheck_at })
    };
    let heard_by = observed.listening_since + REPORT_TIMEOUT;
    if !observed.last_report.contains_key(&ledger.members()[0].worker) && observed.now < heard_by {
        return defer(None, Some(heard_by));
    }
    let process = holder.process.filter(|process| process.exit.is_none() && holder.has_work())?;
    let has_moved = is_outdated && holder.saves_elsewhere(job);
    let has_checkpoint = job.spec.checkpoint.is_some();
    let message = if wanted > 0 && (has_moved || (holder.is_synced() && !holder.keeps_checkpoints())) {
        "The change of the spec waits for the job's next restart, because new workers would find no checkpoint of \
         these ones' work. To apply it now, at the cost of that work, suspend the job and resume it."
            .into()
    } else if adapts && has_moved && has_checkpoint {
        "The job stops once workers that use the new spec.checkpoint have its state. To stop it now, at the cost \
         of that state, remove spec.checkpoint."
            .into()
    } else {
        let problem = process.checkpoints.problem.as_ref().filter(|_| has_checkpoint && !has_moved)?;
        format!(
            "The job trains on until it has saved a checkpoint. To stop it now, at the cost of its unsaved work, \
             delete its pods. {problem}"
        )
    };
    defer(Some(message), None)
}

/// For a job that is being stopped on its owner's order, with no checkpoint to resume from.
pub fn discard_event(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    before: &MembershipState,
    after: &MembershipState,
    observed: &Observed,
) -> Option<Event> {
    let is_stopped = matches!(after.stage(), Stage::Stopping { cause: StopCause::Resize, .. });
    let holder = Holder::of(before, observed).filter(|_| is_stopped)?;
    let steps = status.progress.as_ref().map(|progress| progress.step).filter(|steps| *steps > 0)?;
    (!holder.keeps_checkpoints() || holder.saves_elsewhere(job))
        .then(|| discarded("The job was stopped with no checkpoint to resume from", steps))
}

/// For a job that has been deleted before its end.
pub fn deletion_event(status: &HorovodJobStatus) -> Option<Event> {
    let progress = status.progress.as_ref().filter(|_| status.phase == Phase::Running)?;
    let saved = status.checkpoint.as_ref().and_then(|checkpoint| checkpoint.step);
    let steps = progress.step.checked_sub(saved.unwrap_or(0)).filter(|steps| *steps > 0)?;
    Some(match saved {
        Some(step) => discarded(&format!("The job was deleted after its checkpoint of step {step}"), steps),
        None => discarded("The job was deleted with no checkpoint", steps),
    })
}

fn discarded(what: &str, steps: u64) -> Event {
    let note = format!(
        "{what}. That discards {}, unless the script has saved its work.",
        counted(steps as usize, "step")
    );
    event(EventType::Warning, "WorkDiscarded", &note)
}
