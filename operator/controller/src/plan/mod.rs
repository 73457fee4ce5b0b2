//! Every decision about one job, as a pure function of what has been observed.

mod avoidance;
mod checkpoints;
mod claim;
mod clock;
mod diagnosis;
mod disposal;
mod gang;
mod goodput;
mod ledger;
mod lifetime;
mod pod_state;
mod report;
mod roll;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use avoidance::Avoidance;
pub use claim::Claim;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::events::Event;
pub use report::event;
use roundel_api::{FailureAction, HorovodJob, HorovodJobStatus, WorkerPod};
use roundel_rendezvous::membership::{self, Ledger, Situation, Stage, Weight};
use roundel_rendezvous::{Attempt, Heard, Moment, Process, WorkerId};

use crate::objects::{Blueprint, Installation};

/// What the operator knows of a job, besides the job itself. Any of it may be stale.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The job's pods, by name.
    pub pods: BTreeMap<String, Arc<Pod>>,
    pub heard: HashMap<WorkerId, Heard>,
    /// Those of the pods' nodes that are about to be taken away, each with the taint that says so.
    pub doomed_nodes: HashMap<String, String>,
    pub has_service: bool,
    /// Why the API server last turned a pod down.
    pub refusal: Option<String>,
    /// The other gangs that wait for a turn or have one.
    pub rivals: Vec<Claim>,
    /// This job has taken a turn, which its status may not show yet.
    pub has_turn: bool,
    pub listening_since: Moment,
    pub now: Moment,
}

impl Observed {
    /// Every process that an agent has reported on, with its attempt.
    fn processes(&self) -> impl Iterator<Item = (Attempt, &Process)> {
        let reports = self.heard.values().map(|heard| &heard.report);
        reports.flat_map(|report| report.processes.iter().map(|process| (report.attempt, process)))
    }
}

/// Nothing in a plan may take effect before its status is stored.
pub struct Plan {
    pub status: HorovodJobStatus,
    /// What to announce to the agents.
    pub ledger: Ledger,
    pub events: Vec<Event>,
    pub blueprint: Result<Blueprint, String>,
    pub create: Vec<WorkerPod>,
    pub create_service: bool,
    /// Pods whose gang may now be placed.
    pub ungate: Vec<String>,
    pub delete_job: bool,
    pub delete: Vec<String>,
    /// Pods whose containers should stop, but which stay for their logs.
    pub release: Vec<String>,
    /// When to plan again even if nothing changes.
    pub wake_at: Option<Moment>,
}

pub fn plan(job: &HorovodJob, observed: &Observed, installation: &Installation) -> Plan {
    let mut status = job.status.clone().unwrap_or_default();
    let before = ledger::load(&status);
    // Until its first attempt a job follows the operator, so that a wrong image can be mended.
    let runtime_image = status.runtime_image.take().filter(|_| before.attempt.0 > 0);
    let runtime_image =
        status.runtime_image.insert(runtime_image.unwrap_or_else(|| installation.runtime_image.clone()));
    let blueprint = Blueprint::new(job, runtime_image, installation);

    roll::take_attendance(&mut status.pods, observed);
    let mut placement = gang::advance(job, &mut status, &before, observed);
    let avoidance = Avoidance::of(job, &status, observed);
    let workers = roll::workers(job, &status.pods, &before, blueprint.as_ref().ok(), &avoidance, observed);
    let situation = Situation {
        workers: &workers,
        wanted: job.spec.wanted_workers() as usize,
        least: job.spec.min_replicas.map(|least| least as usize),
        least_ranks: 0,
        most: job.spec.max_replicas.map_or(usize::MAX, |most| most as usize),
        backoff_limit: job.spec.backoff_limit,
        weigh: &|exit_code| match job.spec.action_on(exit_code) {
            FailureAction::Ignore => Weight::Free,
            FailureAction::Count => Weight::Counted,
            FailureAction::FailJob => Weight::Fatal,
        },
        listening_since: observed.listening_since,
        now: observed.now,
    };
    let deadline = lifetime::deadline(job, &mut status, observed.now);
    let mut step = membership::step(&before, &situation);
    let timed_out = !step.ledger.stage.is_final() && deadline.is_some_and(|due| due <= observed.now);
    if timed_out {
        (step.ledger.stage, step.ledger.revision) = (Stage::Failed, before.revision + 1);
    }
    let incidents =
        step.incidents.iter().map(|incident| report::incident(incident, &status, observed)).collect();
    roll::renew(job, &mut status, &workers, &before, &step);

    let finished = step.ledger.stage.is_final();
    let restart_at = Some(step.ledger.elastic.restart_at).filter(|restart_at| observed.now < *restart_at);
    let backing_off = matches!(step.ledger.stage, Stage::Gathering { not_before } if observed.now < not_before)
        || restart_at.is_some()
        || placement.backing_off;
    let may_create = !(finished || backing_off || step.ledger.stage == Stage::Finishing);
    let create: Vec<_> = status.pods.iter().filter(|pod| may_create && !pod.observed).cloned().collect();

    let (obstacle, recheck_at) =
        diagnosis::diagnose(&status, &step.ledger, blueprint.as_ref().err(), observed);
    let obstacle = placement.explain(obstacle).filter(|_| !finished);
    let mut events = report::update(
        job,
        &mut status,
        report::Findings { ledger: &step.ledger, workers: &workers, incidents, obstacle, timed_out },
        observed,
    );
    if finished {
        status.gang = None;
    }
    let awaits_message = lifetime::collect_message(&mut status, observed);
    let (job_expiry, pod_expiry) = (lifetime::job_expiry(job, &status), lifetime::pod_expiry(job, &status));
    let pods_expired = pod_expiry.is_some_and(|due| due <= observed.now);
    let disposal = disposal::dispose(&status, &step.ledger, pods_expired, awaits_message, observed);
    let avoidance_now = Avoidance::of(job, &status, observed);
    if !finished && !step.incidents.is_empty() {
        events.extend(avoidance_now.events_since(&avoidance));
    }
    let standstill_at = status.progress.as_ref().and_then(goodput::standstill_at);
    let deadlines = [
        step.wake_at,
        restart_at,
        recheck_at,
        disposal.recheck_at,
        avoidance_now.recheck_at,
        standstill_at,
        placement.recheck_at,
    ];
    let still_to_come =
        [deadline, job_expiry, pod_expiry].into_iter().flatten().filter(|due| observed.now < *due);
    Plan {
        wake_at: deadlines.into_iter().flatten().chain(still_to_come).min(),
        // Whoever watches the job sees its end first.
        delete_job: before.stage.is_final() && job_expiry.is_some_and(|due| due <= observed.now),
        ungate: if finished { Vec::new() } else { placement.ungate },
        create_service: !observed.has_service && !finished,
        create: if blueprint.is_ok() { create } else { Vec::new() },
        delete: disposal.delete,
        release: disposal.release,
        ledger: step.ledger,
        status,
        events,
        blueprint: blueprint
            .map(|blueprint| blueprint.avoiding(&avoidance_now.avoided).gated(placement.gate_new_pods)),
    }
}
