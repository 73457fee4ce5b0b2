//! Records failures and lost workers for the job's owner.

use roundel_api::{Incident, IncidentReason, LossReason};
use roundel_membership::ExitCause;
use roundel_membership::machine::{self, Cause, Loss};

use super::node_records;
use crate::actions::Actions;
use crate::clock;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::state::State;
use crate::text::{MAX_NOTE_BYTES, shortened};

const MAX_INCIDENTS: usize = 10;
const MAX_LOG_LINES: usize = 20;
const MAX_LOG_BYTES: usize = 2048;

pub fn record(incident: &machine::Incident, state: &mut State, observed: &Observed, actions: &mut Actions) {
    let incident = describe(incident, state, observed);
    let note = match incident.last_lines.lines().last() {
        Some(line) => format!("{} Its last line: {line}", incident.message),
        None => incident.message.clone(),
    };
    actions.emit(EventReason::Incident(incident.reason), &note);
    state.incidents.push(incident);
    state.incidents.drain(..state.incidents.len().saturating_sub(MAX_INCIDENTS));
}

fn describe(incident: &machine::Incident, state: &State, observed: &Observed) -> Incident {
    let pod = incident.worker.0.clone();
    let node = node_records::node_of(&pod, state, observed).cloned();
    let place = node.as_ref().map_or_else(|| pod.clone(), |node| format!("{pod} on node {node}"));
    let subject =
        incident.rank.map_or_else(|| format!("Pod {place}"), |rank| format!("Rank {rank} (pod {place})"));
    let exit = incident.exit();
    let (reason, loss) = match &incident.cause {
        Cause::Failure(_) => (IncidentReason::WorkerFailed, None),
        Cause::JoinFailure(_) => (IncidentReason::JoinFailed, None),
        Cause::Stall(_) => (IncidentReason::StallTimeout, None),
        Cause::ResetLoop(_) => (IncidentReason::ResetLoop, None),
        Cause::Loss(loss) => (IncidentReason::WorkerLost, Some(loss_reason(loss))),
    };
    let message = match &incident.cause {
        Cause::Stall(account) => account.clone(),
        cause => format!("{subject} {}.", cause.to_string().trim_end_matches('.')),
    };
    Incident {
        time: clock::time(observed.now),
        reason,
        message: shortened(&message, MAX_NOTE_BYTES),
        rank: incident.rank.map(|rank| rank.0),
        loss,
        exit_code: exit.map(|exit| exit.code),
        out_of_memory: exit.is_some_and(|exit| exit.cause == ExitCause::OutOfMemory),
        last_lines: exit.map(|exit| log_tail(&exit.last_lines)).unwrap_or_default(),
        pod,
        node,
    }
}

fn loss_reason(loss: &Loss) -> LossReason {
    match loss {
        Loss::Deleted => LossReason::Deleted,
        Loss::Disrupted(_) => LossReason::Disrupted,
        Loss::Notice(_) => LossReason::Notice,
        Loss::Refused(_) => LossReason::Refused,
        Loss::Signalled => LossReason::Signalled,
        Loss::Silent => LossReason::Silent,
        Loss::Vanished => LossReason::Vanished,
    }
}

fn log_tail(output: &str) -> String {
    let lines: Vec<_> =
        output[output.ceil_char_boundary(output.len().saturating_sub(MAX_LOG_BYTES))..].lines().collect();
    lines[lines.len().saturating_sub(MAX_LOG_LINES)..].join("\n")
}
