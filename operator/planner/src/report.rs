//! What the job's owner sees: the phase, the conditions, the message and the Events.

use std::collections::HashSet;

use crate::event::{Event, EventType};
use kube::ResourceExt;
use roundel_api::{Condition, HorovodJob, HorovodJobStatus, Incident, JOB_LABEL, Phase};
use roundel_membership::machine::{MembershipState, Stage, StopCause, Worker, WorkerHealth};

use super::diagnosis::Obstacle;
use super::incidents::{failed_joins, failure, with_last_line, with_output};
use super::{Observed, checkpoints, clock, goodput, holdup, ledger, pod_state};
use crate::objects;

const TRAINING: &str = "Training";
const KEPT_INCIDENTS: usize = 10;
/// The API server refuses a longer note.
pub const LONGEST_NOTE: usize = 1024;

pub struct Findings<'a> {
    pub ledger: &'a MembershipState,
    pub workers: &'a [Worker],
    pub incidents: Vec<Incident>,
    pub obstacle: Option<Obstacle>,
    /// How the replacement of the workers stands, if one is under way.
    pub rollout: Option<String>,
    /// The reason and the message of the FixedSize condition.
    pub fixed_size: Option<(&'static str, String)>,
    pub timed_out: bool,
}

pub fn shortened(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        text.into()
    } else {
        format!("{}...", &text[..text.floor_char_boundary(bytes - 3)])
    }
}

pub fn event(type_: EventType, reason: &str, note: &str) -> Event {
    Event { type_, reason: reason.into(), note: Some(shortened(note, LONGEST_NOTE)) }
}

/// Brings `status` up to date, and returns the Events for what has changed.
pub fn update(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    findings: Findings<'_>,
    observed: &Observed,
) -> Vec<Event> {
    let Findings { ledger, workers, incidents, obstacle, rollout, fixed_size, timed_out } = findings;
    let before = ledger::load(status);
    let mut events = Vec::new();
    status.observed_generation = job.metadata.generation.unwrap_or_default();
    count(job, status, ledger, workers, observed);
    if before.stage().is_final() {
        return events;
    }
    ledger::store(ledger, status, observed);

    status.completion_time = ledger.stage().is_final().then(|| clock::time(observed.now));
    status.phase = phase(job, ledger);
    for incident in incidents {
        events.push(event(EventType::Warning, &incident.reason, &with_last_line(&incident)));
        status.incidents.push(incident);
        status.incidents.drain(..status.incidents.len().saturating_sub(KEPT_INCIDENTS));
    }

    status.run_id = objects::run_id(job);
    events.extend(goodput::update(status, &before, ledger, observed));
    events.extend(checkpoints::update(job, status, ledger.attempt(), observed));
    events.extend(holdup::update(status, ledger, observed));

    let (reason, message) = match job.spec.active_deadline_seconds.filter(|_| timed_out) {
        Some(seconds) => (
            "DeadlineExceeded",
            format!("The job ran for longer than its activeDeadlineSeconds of {seconds}."),
        ),
        None => progress(job, status, ledger, observed),
    };
    if ledger.attempt() != before.attempt() {
        events.push(event(EventType::Normal, "Started", &message));
    } else if ledger.membership_id() != before.membership_id() {
        events.extend(change_of_membership(&before, ledger));
    }
    match ledger.stage() {
        Stage::Complete => events.push(event(EventType::Normal, reason, &message)),
        Stage::Failed { .. } if timed_out => events.push(event(EventType::Warning, reason, &message)),
        Stage::Failed { .. } => {
            let (_, note) = failure(job, status, |incident| incident.message.clone());
            events.push(event(EventType::Warning, reason, &note));
        }
        _ => {}
    }
    // An elastic job is expected to train while some of its pods find no node.
    let unhindered =
        obstacle.as_ref().is_none_or(|obstacle| ledger.is_elastic() && obstacle.reason == "Unschedulable");
    let rollout = rollout.filter(|_| ledger.is_adapting());
    let healthy = unhindered
        && rollout.is_none()
        && !ledger.is_below_minimum()
        && (ledger.members().is_empty() || ledger.stage().is_final() || !checkpoints::is_failing(status))
        && matches!(status.phase, Phase::Running | Phase::Complete | Phase::Paused | Phase::Suspended);
    let fixed_size = fixed_size.as_ref().map(|(reason, message)| (true, *reason, message.as_str()));
    let ignored = fixed_size
        .map(|(_, reason, message)| (reason, message))
        .filter(|(reason, _)| *reason == "ResizeIgnored");
    for (reason, message) in
        obstacle.iter().map(|obstacle| (obstacle.reason, obstacle.message.as_str())).chain(ignored)
    {
        if status.conditions.iter().all(|known| known.reason != reason) {
            events.push(event(EventType::Warning, reason, message));
        }
    }
    let newcomers = failed_joins(status, ledger).unwrap_or_default();
    let (reason, message) =
        obstacle.map_or((reason, message), |obstacle| (obstacle.reason, obstacle.message + &newcomers));
    let (reason, message) = match rollout {
        Some(note) => {
            (if reason == TRAINING { "ReplacingWorkers" } else { reason }, format!("{note} {message}"))
        }
        None => (reason, message),
    };
    let message =
        status.holdup.iter().fold(message, |message, holdup| format!("{message} {}", holdup.message));
    set_conditions(status, ledger, (healthy, reason, &message), fixed_size, observed);
    status.message = message;
    events
}

fn change_of_membership(before: &MembershipState, after: &MembershipState) -> Option<Event> {
    let (first, ranks) = (&after.members().first()?.worker, after.world_size());
    let moved = before.members().first().is_some_and(|old| old.worker != *first);
    let note = format!(
        "From {} to {} in epoch {}. Rank 0 is {} pod {first}.",
        before.world_size(),
        counted(ranks, "rank"),
        after.membership_id(),
        if moved { "now" } else { "still" }
    );
    (moved || ranks != before.world_size()).then(|| event(EventType::Normal, "Resized", &note))
}

fn phase(job: &HorovodJob, ledger: &MembershipState) -> Phase {
    match ledger.stage() {
        Stage::Complete => Phase::Complete,
        Stage::Failed { .. } => Phase::Failed,
        Stage::Running | Stage::Finishing => Phase::Running,
        _ if job.spec.suspend => Phase::Suspended,
        _ if job.spec.wanted_workers() == 0 => Phase::Paused,
        _ if ledger.attempt().0 == 0 => Phase::Pending,
        _ => Phase::Restarting,
    }
}

fn count(
    job: &HorovodJob,
    status: &mut HorovodJobStatus,
    ledger: &MembershipState,
    workers: &[Worker],
    observed: &Observed,
) {
    // A member trains on while it is out of touch with the operator.
    let members: HashSet<_> = ledger.members().iter().map(|member| &member.worker).collect();
    let is_ready = |worker: &&Worker| {
        let stays = matches!(worker.health, WorkerHealth::Present | WorkerHealth::Superseded);
        worker.is_ready() || (stays && members.contains(&worker.id))
    };
    let live = status
        .pods
        .iter()
        .filter_map(|entry| observed.pods.get(&entry.name))
        .filter(|pod| !pod_state::has_ended(pod));
    (status.replicas, status.ready_replicas) = if ledger.stage().is_final() {
        (0, 0)
    } else {
        (live.count() as u32, (workers.iter().filter(is_ready).count() as u32).min(job.spec.wanted_workers()))
    };
    status.workers = format!("{}/{}", status.ready_replicas, job.spec.wanted_workers());
    status.selector = format!("{JOB_LABEL}={}", job.name_any());
}

/// The reason and the message for a job that nothing is in the way of.
fn progress(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    observed: &Observed,
) -> (&'static str, String) {
    let last_incident =
        |describe: fn(&Incident) -> String| status.incidents.last().map(describe).unwrap_or_default();
    let wanted = job.spec.wanted_workers();
    let problem = status.checkpoint.as_ref().and_then(|checkpoint| checkpoint.problem.as_ref());
    let problem = problem.map(|problem| format!(" {problem}")).unwrap_or_default();
    match ledger.stage() {
        Stage::Complete => match ledger.members().iter().filter(|member| !member.finished).count() {
            0 => ("Completed", "Training finished.".into()),
            lost => (
                "Completed",
                format!(
                    "Training finished. It lost {} after hvd.elastic.run had returned.",
                    counted(lost, "worker")
                ),
            ),
        },
        Stage::Failed { .. } => failure(job, status, with_output),
        Stage::Running if ledger.is_below_minimum() => {
            let left = counted(ledger.members().len(), "worker");
            ("TooFewWorkers", format!("Waiting with {left}, which is under minReplicas. The state is kept."))
        }
        Stage::Running => {
            let (ranks, workers) =
                (counted(ledger.world_size(), "rank"), counted(ledger.members().len(), "worker"));
            let newcomers = failed_joins(status, ledger).unwrap_or_default();
            let attempt = ledger.attempt();
            (
                if checkpoints::is_failing(status) { checkpoints::FAILED } else { TRAINING },
                format!("Training with {ranks} on {workers}, attempt {attempt}.{problem}{newcomers}"),
            )
        }
        Stage::Finishing => ("Finishing", format!("A rank has finished. Waiting for the others.{problem}")),
        Stage::Stopping { .. } if checkpoints::is_failing(status) => (
            checkpoints::FAILED,
            format!("Stopping all ranks. Rank 0 stays for as long as it tries to save.{problem}"),
        ),
        _ if job.spec.suspend => ("Suspended", "The job is suspended.".into()),
        _ if wanted == 0 => ("Paused", "The job is paused, because replicas is 0.".into()),
        Stage::Stopping { cause, .. } => {
            let why = match cause {
                StopCause::Fault => "one has failed or was lost",
                StopCause::Resize => "the spec has changed",
                StopCause::Stall => "they have stalled",
            };
            ("Stopping", format!("Stopping all ranks, because {why}."))
        }
        Stage::WaitingForWorkers { .. }
            if let Some(not_before) = ledger.backoff_until()
                && observed.now < not_before =>
        {
            (
                "BackingOff",
                format!("Trying again at {}. {}", clock::time(not_before).0, last_incident(with_output)),
            )
        }
        Stage::WaitingForWorkers { .. } => (
            "WaitingForWorkers",
            format!(
                "{} of {wanted} workers are ready.{}",
                status.ready_replicas,
                straggler(status, observed)
            ),
        ),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Some delays, such as a volume that will not mount, show only in a pod's Events.
fn straggler(status: &HorovodJobStatus, observed: &Observed) -> String {
    let starting = status
        .pods
        .iter()
        .find(|entry| observed.pods.get(&entry.name).is_some_and(|pod| pod_state::phase(pod) == "Pending"));
    starting
        .map(|entry| format!(" `kubectl describe pod {}` shows one that is still starting.", entry.name))
        .unwrap_or_default()
}

/// Whether a condition holds, its reason and its message.
pub type Verdict<'a> = (bool, &'a str, &'a str);

fn set_conditions(
    status: &mut HorovodJobStatus,
    ledger: &MembershipState,
    ready: Verdict<'_>,
    fixed_size: Option<Verdict<'_>>,
    observed: &Observed,
) {
    let elastic = ledger.is_elastic().then_some(if ledger.is_in_elastic_run() {
        (true, "InElasticRun", "Workers can come and go without a restart.")
    } else {
        (
            false,
            "NotInElasticRun",
            "The script has not called hvd.elastic.run, so a resize or a lost worker restarts it.",
        )
    });
    let suspended = match status.phase {
        Phase::Suspended => Some((true, "JobSuspended", "The job is suspended.")),
        _ if status.conditions.iter().all(|known| known.type_ != "Suspended") => None,
        _ => Some((false, "JobResumed", "The job is no longer suspended.")),
    };
    let finals: &[&str] = match status.phase {
        Phase::Complete => &["Complete"],
        // Flux and `helm --wait` know a failure by Stalled.
        Phase::Failed => &["Failed", "Stalled"],
        _ => &[],
    };
    let condition = |(kind, (holds, reason, message)): (&str, Verdict<'_>)| {
        let value = if holds { "True" } else { "False" };
        let unchanged = status.conditions.iter().find(|known| known.type_ == kind && known.status == value);
        Condition {
            type_: kind.into(),
            status: value.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: unchanged
                .map_or_else(|| clock::time(observed.now), |known| known.last_transition_time.clone()),
        }
    };
    status.conditions = [("Ready", ready)]
        .into_iter()
        .chain(elastic.map(|verdict| ("Elastic", verdict)))
        .chain(status.checkpoint.as_ref().map(|known| ("Checkpointed", checkpoints::verdict(known))))
        .chain(fixed_size.map(|verdict| ("FixedSize", verdict)))
        .chain(suspended.map(|verdict| ("Suspended", verdict)))
        .chain(finals.iter().map(|kind| (*kind, (true, ready.1, ready.2))))
        .map(condition)
        .collect();
}
