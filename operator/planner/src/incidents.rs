//! Failures and lost workers, as the status words them.

use roundel_api::{FailureAction, HorovodJob, HorovodJobStatus, Incident};
use roundel_membership::ExitCause;
use roundel_membership::machine::{self, Cause, Loss, MembershipState};

use super::report::{LONGEST_NOTE, counted, shortened};
use super::{Observed, clock, ledger};

const JOIN_FAILED: &str = "JoinFailed";
const KEPT_LINES: usize = 20;
const KEPT_OUTPUT_BYTES: usize = 2048;

pub fn describe(incident: &machine::Incident, status: &HorovodJobStatus, observed: &Observed) -> Incident {
    let pod = incident.worker.0.clone();
    let node = ledger::node_of(&pod, status, observed);
    let place = node.as_ref().map_or_else(|| pod.clone(), |node| format!("{pod} on node {node}"));
    let subject =
        incident.rank.map_or_else(|| format!("Pod {place}"), |rank| format!("Rank {rank} (pod {place})"));
    let exit = incident.exit();
    let reason = match incident.cause {
        Cause::Failure(_) => "WorkerFailed",
        Cause::JoinFailure(_) => JOIN_FAILED,
        Cause::Stall(_) => "StallTimeout",
        Cause::ResetLoop(_) => "ResetLoop",
        Cause::Loss(_) => "WorkerLost",
    };
    let message = match &incident.cause {
        Cause::Stall(account) => account.clone(),
        cause => format!("{subject} {}.", cause.to_string().trim_end_matches('.')),
    };
    Incident {
        time: clock::time(observed.now),
        reason: reason.into(),
        message: shortened(&message, LONGEST_NOTE),
        rank: incident.rank.map(|rank| rank.0),
        loss: if let Cause::Loss(loss) = &incident.cause { Some(kind_of(loss)) } else { None },
        exit_code: exit.map(|exit| exit.code),
        out_of_memory: exit.is_some_and(|exit| exit.cause == ExitCause::OutOfMemory),
        last_lines: exit.map(|exit| last_lines(&exit.last_lines)).unwrap_or_default(),
        pod,
        node,
    }
}

fn kind_of(loss: &Loss) -> roundel_api::Loss {
    match loss {
        Loss::Deleted => roundel_api::Loss::Deleted,
        Loss::Disrupted(_) => roundel_api::Loss::Disrupted,
        Loss::Notice(_) => roundel_api::Loss::Notice,
        Loss::Refused(_) => roundel_api::Loss::Refused,
        Loss::Signalled => roundel_api::Loss::Signalled,
        Loss::Silent => roundel_api::Loss::Silent,
        Loss::Vanished => roundel_api::Loss::Vanished,
    }
}

fn last_lines(output: &str) -> String {
    let lines: Vec<_> =
        output[output.ceil_char_boundary(output.len().saturating_sub(KEPT_OUTPUT_BYTES))..].lines().collect();
    lines[lines.len().saturating_sub(KEPT_LINES)..].join("\n")
}

pub fn with_output(incident: &Incident) -> String {
    match incident.last_lines.as_str() {
        "" => incident.message.clone(),
        lines => format!("{} Its last lines:\n{lines}", incident.message),
    }
}

pub fn with_last_line(incident: &Incident) -> String {
    incident.last_lines.lines().last().map_or_else(
        || incident.message.clone(),
        |line| format!("{} Its last line: {line}", incident.message),
    )
}

/// The reason and the message for a job that its last incident has failed.
pub fn failure(
    job: &HorovodJob,
    status: &HorovodJobStatus,
    describe: fn(&Incident) -> String,
) -> (&'static str, String) {
    let last = status.incidents.last();
    let (code, last) = (last.and_then(|last| last.exit_code), last.map(describe).unwrap_or_default());
    if code.is_some_and(|code| job.spec.action_on(code) == FailureAction::FailJob) {
        return ("PodFailurePolicy", format!("The podFailurePolicy allows no retry. {last}"));
    }
    let (failures, limit) = (status.failures, job.spec.backoff_limit);
    ("BackoffLimitExceeded", format!("Failure {failures} is over the backoffLimit of {limit}. {last}"))
}

/// Why a job that trains does not get the workers that it wants.
pub fn failed_joins(status: &HorovodJobStatus, ledger: &MembershipState) -> Option<String> {
    let times = Some(ledger.failed_joins()).filter(|times| *times > 0)?;
    let last = status
        .incidents
        .iter()
        .rfind(|incident| incident.reason == JOIN_FAILED || incident.rank.is_none())?;
    Some(format!(
        " New workers have failed to join {}, and are not started again before {}. {}",
        counted(times as usize, "time"),
        clock::time(ledger.backoff_until().unwrap_or_default()).0,
        with_output(last)
    ))
}
