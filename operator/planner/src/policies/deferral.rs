//! A change of the spec that would stop all ranks waits, if that would destroy work which the job's
//! owner means to keep. Only an explicit order discards work, and an Event then says how much.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use roundel_api::{HorovodJob, Phase};
use roundel_membership::Process;
use roundel_membership::machine::{MembershipState, Stage, StopCause};

use super::checkpoints;
use crate::actions::Actions;
use crate::event::{Event, EventReason};
use crate::objects::PodTemplate;
use crate::observed::Observed;
use crate::state::State;
use crate::text::counted;
use crate::wait::{Wait, WaitReason};

/// A new leader waits this long for rank 0 to say what it holds.
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);

/// The job runs on as it is.
pub struct Deferral {
    /// The job with the size that it has now.
    pub job: HorovodJob,
    /// Whether outdated pods count as current, because their state cannot be handed on.
    pub keeps_pods: bool,
    /// What to tell the job's owner. There is nothing while a new leader waits for rank 0's report.
    pub wait: Option<Wait>,
}

/// Rank 0, which has whatever state the job has.
struct Holder<'a> {
    pod: &'a Pod,
    process: Option<&'a Process>,
}

impl<'a> Holder<'a> {
    fn of(membership: &MembershipState, observed: &'a Observed) -> Option<Self> {
        let first = membership.members().first().filter(|_| membership.stage() == Stage::Running)?;
        let report = observed.last_report.get(&first.worker).map(|last_report| &last_report.report);
        let report = report.filter(|report| report.attempt == membership.attempt());
        let process = report.and_then(|report| report.processes.first());
        Some(Self { pod: observed.pods.get(&first.worker.0)?, process })
    }

    fn is_synced(&self) -> bool {
        self.process.and_then(|process| process.progress).is_some_and(|progress| progress.synced)
    }

    fn is_protected(&self) -> bool {
        self.process.is_some_and(|process| process.is_protected)
    }

    fn has_work(&self) -> bool {
        self.is_synced()
            || self.is_protected()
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

/// The deferral that `job` needs, if its spec has changed. `template` is that of the new spec.
pub fn find(
    job: &HorovodJob,
    state: &State,
    template: Option<&PodTemplate>,
    observed: &Observed,
    actions: &mut Actions,
) -> Option<Deferral> {
    let membership = &state.membership;
    let holder = Holder::of(membership, observed)?;
    let adapts = membership.is_in_elastic_run() && job.spec.min_replicas.is_some();
    let desired = job.spec.desired_workers() as usize;
    // While successors join, an elastic job has more members than it wants.
    let size = if adapts { state.pods.len().max(1) } else { membership.members().len() };
    let is_outdated = template.is_some_and(|template| template.outdates(holder.pod));
    let is_resized = desired != size && Some(desired) != membership.initial_workers();
    if desired > 0 && (adapts || !(is_outdated || is_resized)) {
        return None;
    }
    let defer = |message: Option<String>| {
        let mut job = job.clone();
        job.spec.suspend = false;
        job.spec.replicas = size as u32;
        job.spec.min_replicas = job.spec.min_replicas.map(|min| min.min(size as u32));
        job.spec.max_replicas = job.spec.max_replicas.map(|max| max.max(size as u32));
        let wait = message.map(|message| Wait::new(WaitReason::ChangeDeferred, message));
        Some(Deferral { job, keeps_pods: !adapts, wait })
    };
    let heard_by = observed.listening_since + REPORT_TIMEOUT;
    if !observed.last_report.contains_key(&membership.members()[0].worker)
        && !actions.is_due(heard_by, observed.now)
    {
        return defer(None);
    }
    let process = holder.process.filter(|process| process.exit.is_none() && holder.has_work())?;
    let has_moved = is_outdated && holder.saves_elsewhere(job);
    let has_checkpoint = job.spec.checkpoint.is_some();
    // A protected trainer's snapshots outlast a resize, but not their pods.
    let needs_checkpoint = holder.is_synced() || (holder.is_protected() && is_outdated);
    let message = if desired > 0 && (has_moved || (needs_checkpoint && !holder.keeps_checkpoints())) {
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
    defer(Some(message))
}

/// Emits an Event if the job is being stopped on its owner's order, with no checkpoint to resume from.
pub fn warn_of_discarded_work(
    job: &HorovodJob,
    state: &State,
    before: &MembershipState,
    observed: &Observed,
    actions: &mut Actions,
) {
    if matches!(state.membership.stage(), Stage::Stopping { cause: StopCause::Resize, .. })
        && let Some(holder) = Holder::of(before, observed)
        && let Some(progress) = state.observations.progress.as_ref().filter(|progress| progress.step > 0)
        && !(holder.is_protected() && job.spec.desired_workers() > 0)
        && (!holder.keeps_checkpoints() || holder.saves_elsewhere(job))
    {
        actions
            .events
            .push(discarded("The job was stopped with no checkpoint to resume from", progress.step));
    }
}

/// The Event for a job that was deleted in `state`, if that has discarded work.
pub fn deletion_event(state: &State) -> Option<Event> {
    let progress = state.observations.progress.as_ref().filter(|_| state.phase == Phase::Running)?;
    let saved = state.saved_step();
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
    Event::new(EventReason::WorkDiscarded, &note)
}
