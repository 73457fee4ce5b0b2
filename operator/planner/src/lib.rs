//! Every decision about one job, as a pure function of what has been observed.
#![allow(missing_docs)]

mod avoidance;
mod checkpoints;
mod claim;
mod clock;
mod deferral;
mod diagnosis;
mod disposal;
mod event;
mod gang;
mod goodput;
mod holdup;
mod incidents;
mod job_key;
mod ledger;
mod lifetime;
mod network_policy;
pub mod objects;
mod pod_group;
mod pod_state;
mod rejection;
mod report;
mod roll;
mod rollout;
pub mod schedulers;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub use crate::event::{Event, EventType};
use avoidance::Avoidance;
pub use claim::Claim;
pub use deferral::deletion_event;
pub use job_key::JobKey;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use report::Findings;
pub use report::event;
use roundel_api::{FailureAction, HorovodJob, HorovodJobStatus, WorkerPod};
use roundel_membership::machine::{self, Inputs, MembershipState, Stage, Step, Worker};
use roundel_membership::{LastReport, Process, Timestamp, WorkerId};

use crate::objects::{Blueprint, Companion, Installation};
pub use crate::rejection::{Problem, Refusal};

/// What the operator knows of a job, besides the job itself. Any of it may be stale.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The job's pods, by name.
    pub pods: BTreeMap<String, Arc<Pod>>,
    pub last_report: HashMap<WorkerId, LastReport>,
    /// Those of the pods' nodes that are about to be taken away, each with the taint that says so.
    pub doomed_nodes: HashMap<String, String>,
    /// Likewise those that somebody would like emptied, and can wait for.
    pub draining_nodes: HashMap<String, String>,
    pub has_service: bool,
    /// The job's own, and those of its namespace that belong to no job.
    pub network_policies: Vec<Arc<NetworkPolicy>>,
    /// Why the API server last turned a pod down.
    pub refusal: Option<Refusal>,
    pub group_problem: Option<Problem>,
    /// The other gangs that wait for a turn or have one.
    pub rivals: Vec<Claim>,
    /// This job has taken a turn, which its status may not show yet.
    pub has_turn: bool,
    pub listening_since: Timestamp,
    pub now: Timestamp,
}

impl Observed {
    /// Whether the pod's agent has got SIGTERM.
    fn is_signalled(&self, pod: &str) -> bool {
        self.last_report.get(&WorkerId(pod.into())).is_some_and(|last_report| last_report.report.leaving)
    }

    /// Every process that an agent has reported on.
    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.last_report.values().flat_map(|last_report| &last_report.report.processes)
    }
}

/// Nothing in a plan may take effect before its status is stored.
pub struct Plan {
    pub status: HorovodJobStatus,
    /// What to announce to the agents.
    pub ledger: MembershipState,
    pub events: Vec<Event>,
    pub blueprint: Result<Blueprint, String>,
    pub create: Vec<WorkerPod>,
    pub create_service: bool,
    pub network_policy: Option<Companion>,
    pub pod_group: Option<Companion>,
    /// Pods wait on the group, so it had better exist.
    pub renew_group: bool,
    pub spent_group: Option<Companion>,
    /// Kueue's Workloads that would keep their quota for a pod on a dead node.
    pub dead_workloads: Vec<Companion>,
    /// Pods whose group Kueue must be told is over.
    pub close: Vec<String>,
    /// Pods whose gang may now be placed.
    pub ungate: Vec<String>,
    /// Pods on dead nodes that must no longer count as the job's to the scheduler.
    pub unlabel: Vec<String>,
    pub delete_job: bool,
    pub delete: Vec<String>,
    /// Pods whose containers should stop, but which stay for their logs.
    pub release: Vec<String>,
    /// When to plan again even if nothing changes.
    pub wake_at: Option<Timestamp>,
}

pub fn plan(asked: &HorovodJob, observed: &Observed, installation: &Installation) -> Plan {
    let asked = &*pod_group::in_queue(asked, pod_group::labelled_queue(asked));
    let mut status = asked.status.clone().unwrap_or_default();
    let before = ledger::load(&status);
    let assigned_queue = pod_group::assigned_queue(asked, &before, observed);
    let asked = &*pod_group::in_queue(asked, assigned_queue.as_deref());
    let blueprint = Blueprint::new(asked, runtime_image(&mut status, &before, installation), installation);
    roll::take_attendance(&mut status.pods, observed);
    let mut deferral = deferral::find(
        &pod_group::as_admitted(asked, &status),
        &status,
        &before,
        blueprint.as_ref().ok(),
        observed,
    );
    let deferred = deferral.as_mut().and_then(|deferral| deferral.obstacle.take());
    let in_effect = deferral.as_ref().map_or(asked, |deferral| &deferral.job);
    // The blueprint that pods must match, or be replaced.
    let current =
        blueprint.as_ref().ok().filter(|_| deferral.as_ref().is_none_or(|deferral| !deferral.keeps_pods));
    pod_group::advance(in_effect, &mut status, &before, current, assigned_queue.as_deref(), observed);
    let job = &*pod_group::as_admitted(in_effect, &status);
    rollout::reinstate(job, &mut status, &before, current, observed);
    let mut placement = gang::advance(job, &mut status, &before, installation.longest_turn, observed);
    let avoidance = Avoidance::of(job, &status, observed);
    let mut workers = roll::workers(job, &status.pods, &before, current, &avoidance, observed);
    let rollout = rollout::make_room(job, &mut status, &before, &mut workers, current, observed);

    lifetime::start_clock(job, &mut status, observed.now);
    let deadline = lifetime::deadline(job, &status);
    let abort = deadline.filter(|due| *due <= observed.now).map(|_| machine::AbortCause::DeadlineExceeded);
    let step = decide_membership(job, &status, &before, &workers, abort, observed);
    let timed_out = matches!(step.state.stage(), Stage::Failed { cause: machine::FailureCause::Aborted(_) });
    let incidents = step.incidents.iter().map(|incident| incidents::describe(incident, &status, observed));
    let incidents = incidents.collect();
    roll::renew(job, &mut status, &workers, &before, &step);

    let finished = step.state.stage().is_final();
    if finished {
        (status.gang, status.pod_group, status.rollout) = (None, None, None);
    }
    let may_create = blueprint.is_ok() && !placement.backing_off && wants_pods(&step.state, observed.now);
    let unobserved = status.pods.iter().filter(|pod| may_create && !pod.observed);
    let create = unobserved.take(pod_group::room(&status, observed)).cloned().collect();

    let (obstacle, recheck_at) =
        diagnosis::diagnose(&status, &step.state, blueprint.as_ref().err(), installation, observed);
    let obstacle = match obstacle {
        Some(found) if found.reason != "Unschedulable" => Some(found),
        vague => pod_group::obstacle(job, &status, observed).or(vague),
    };
    let obstacle = placement.explain(obstacle).or(deferred.filter(|_| step.state.stage() == Stage::Running));
    let obstacle = obstacle.filter(|_| !finished);
    let fixed_size = pod_group::fixed_size(in_effect, &status);
    let findings = Findings {
        ledger: &step.state,
        workers: &workers,
        incidents,
        obstacle,
        rollout,
        fixed_size,
        timed_out,
    };
    let mut events = report::update(job, &mut status, findings, observed);
    events.extend(deferral::discard_event(job, &status, &before, &step.state, observed));
    let awaits_message = lifetime::collect_message(&mut status, observed);
    let (job_expiry, pod_expiry) = (lifetime::job_expiry(job, &status), lifetime::pod_expiry(job, &status));
    let pods_expired = pod_expiry.is_some_and(|due| due <= observed.now);
    let disposal = disposal::dispose(&status, &step.state, pods_expired, awaits_message, observed);
    let avoidance_now = Avoidance::of(job, &status, observed);
    if !finished && !step.incidents.is_empty() {
        events.extend(avoidance_now.events_since(&avoidance));
    }
    let deadlines = [
        step.wake_at,
        recheck_at,
        disposal.recheck_at,
        avoidance_now.recheck_at,
        status.progress.as_ref().and_then(goodput::standstill_at),
        placement.recheck_at,
        deferral.as_ref().and_then(|deferral| deferral.recheck_at),
    ];
    let (dead_workloads, lingering): (Vec<_>, Vec<_>) =
        pod_group::lingering_workloads(job, &status, observed)
            .into_iter()
            .partition(|(_, due)| *due <= observed.now);
    let (dead_anchors, anchors): (Vec<_>, Vec<_>) =
        topology::anchors(job, &step.state, observed).into_iter().partition(|(_, due)| *due <= observed.now);
    let still_to_come = [
        anchors.iter().map(|(_, due)| *due).min(),
        lingering.iter().map(|(_, due)| *due).min(),
        deadline,
        job_expiry,
        pod_expiry,
        step.state.backoff_until(),
        pod_group::stuck_at(&status, observed),
    ];
    let still_to_come = still_to_come.into_iter().flatten().filter(|due| observed.now < *due);
    let group = status.pod_group.as_ref();
    let old_group =
        job.status.as_ref().and_then(|old| old.pod_group.as_ref()).filter(|old| Some(*old) != group);
    Plan {
        wake_at: deadlines.into_iter().flatten().chain(still_to_come).min(),
        // Whoever watches the job sees its end first.
        delete_job: before.stage().is_final() && job_expiry.is_some_and(|due| due <= observed.now),
        ungate: if finished { Vec::new() } else { placement.ungate },
        // Its first pods come first.
        create_service: !observed.has_service && !finished && !observed.pods.is_empty(),
        network_policy: network_policy::wanted(job, blueprint.as_ref().ok(), installation, observed)
            .filter(|_| !finished),
        pod_group: group.and_then(|group| pod_group::companion(job, group)),
        renew_group: group.is_some() && roll::lacks_nodes(&status.pods, observed),
        spent_group: old_group
            .and_then(|old| pod_group::companion(job, old))
            .filter(|old| old.object.is_some()),
        dead_workloads: dead_workloads.into_iter().map(|(workload, _)| workload).collect(),
        unlabel: dead_anchors.into_iter().map(|(pod, _)| pod).collect(),
        close: pod_group::to_close(&status, observed),
        blueprint: blueprint.map(|blueprint| {
            blueprint.avoiding(&avoidance_now.nodes).gated(placement.gate_new_pods).in_group(job, group)
        }),
        delete: disposal.delete,
        release: disposal.release,
        ledger: step.state,
        create,
        status,
        events,
    }
}

/// Until its first attempt a job follows the operator, so that a wrong image can be mended.
fn runtime_image<'a>(
    status: &'a mut HorovodJobStatus,
    ledger: &MembershipState,
    installation: &Installation,
) -> &'a str {
    let kept = status.runtime_image.take().filter(|_| ledger.attempt().0 > 0);
    status.runtime_image.insert(kept.unwrap_or_else(|| installation.runtime_image.clone()))
}

fn decide_membership(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    workers: &[Worker],
    abort: Option<machine::AbortCause>,
    observed: &Observed,
) -> Step {
    let stall = holdup::overdue(job, status, ledger, observed);
    let situation = Inputs {
        workers,
        size: machine::Size {
            desired: machine::DesiredWorkers::Exactly(job.spec.wanted_workers() as usize),
            min_workers: job.spec.min_replicas.map(|least| least as usize),
            min_ranks: None,
            max_workers: job.spec.max_replicas.map(|most| most as usize),
        },
        restart_policy: machine::RestartPolicy::OnFailure {
            backoff_limit: job.spec.backoff_limit,
            action_on: &|exit_code| match job.spec.action_on(exit_code) {
                FailureAction::Ignore => machine::FailureAction::Ignore,
                FailureAction::Count => machine::FailureAction::Count,
                FailureAction::FailJob => machine::FailureAction::FailJob,
            },
        },
        saved_step: ledger.saved_step(),
        abort,
        kept_work: goodput::kept_work(status),
        stall: stall.as_ref(),
        listening_since: observed.listening_since,
        now: observed.now,
    };
    machine::step(ledger, &situation)
}

/// Not while the job backs off, and not once it is ending.
fn wants_pods(ledger: &MembershipState, now: Timestamp) -> bool {
    ledger.backoff_until().is_none_or(|until| until <= now)
        && match ledger.stage() {
            Stage::WaitingForWorkers { .. } | Stage::Running | Stage::Stopping { .. } => true,
            Stage::Finishing | Stage::Complete | Stage::Failed { .. } => false,
        }
}
