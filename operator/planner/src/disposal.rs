//! Which pods to delete, and which to stop but keep for their logs.

use std::collections::HashSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJobStatus;
use roundel_membership::machine::{MembershipState, Stage, WorkerHealth};
use roundel_membership::{Timestamp, WorkerId};

use super::{Observed, clock, pod_state};
use crate::objects::pod_generation;

/// How long an agent has to hear that its job is over, and to exit by itself.
const EXIT_WITHIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Disposal {
    pub delete: Vec<String>,
    pub release: Vec<String>,
    pub recheck_at: Option<Timestamp>,
}

/// Pods that have `expired` are deleted, but while `awaits_message` holds, not before they are overdue.
pub fn dispose(
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    expired: bool,
    awaits_message: bool,
    observed: &Observed,
) -> Disposal {
    let current: HashSet<_> = status.pods.iter().map(|entry| &entry.name).collect();
    let members: HashSet<_> = ledger.members().iter().map(|member| &member.worker.0).collect();
    // To delete a pod that has got SIGTERM would hide why it has.
    let unexplained: HashSet<_> = ledger.terminating().map(|worker| &worker.0).collect();
    let exit_by = status.completion_time.as_ref().map(|time| clock::moment(time.0) + EXIT_WITHIN);
    let mut disposal = Disposal::default();
    for (name, pod) in &observed.pods {
        // A pod of a later generation means that this status is stale.
        if pod.metadata.deletion_timestamp.is_some() || pod_generation(name) > Some(status.pod_generation) {
            continue;
        }
        let is_blamed =
            status.incidents.iter().any(|incident| incident.pod == *name && incident.exit_code.is_some());
        let is_ending = pod_state::presence(pod) != WorkerHealth::Present;
        let is_evidence = unexplained.contains(name)
            || (is_ending && is_blamed)
            || (members.contains(name) && (is_ending || observed.is_signalled(name)));
        let is_needed = members.contains(name) && is_member_needed(pod, status, ledger, observed);
        let overdue = exit_by.is_some_and(|exit_by| observed.now >= exit_by);
        // A placed pod's phase can lag behind a short job, and its logs should stay.
        let never_ran = pod_state::phase(pod) == "Pending" && (overdue || pod_state::node(pod).is_none());
        if !(current.contains(name) || is_evidence || is_needed)
            || (exit_by.is_some() && never_ran)
            || (expired && (overdue || !awaits_message))
        {
            disposal.delete.push(name.clone());
        } else if pod_state::has_ended(pod) || pod_state::is_released(pod) {
            continue;
        } else if has_only_sidecars_left(pod) || overdue {
            disposal.release.push(name.clone());
        } else {
            disposal.recheck_at = exit_by;
        }
    }
    disposal
}

/// A member that is off the roll may be the last with the state, so no deletion starts its grace period.
fn is_member_needed(
    pod: &Pod,
    status: &HorovodJobStatus,
    ledger: &MembershipState,
    observed: &Observed,
) -> bool {
    let has_checkpoints = status.checkpoint.is_some();
    if matches!(ledger.stage(), Stage::Stopping { .. }) {
        let id = WorkerId(pod.name_any());
        // A new leader has yet to hear whether rank 0 is saving.
        let is_saving =
            observed.last_report.get(&id).map_or(ledger.members()[0].worker == id, |last_report| {
                last_report
                    .report
                    .processes
                    .iter()
                    .any(|process| process.saves_on_stop && process.exit.is_none())
            });
        return has_checkpoints && is_saving;
    }
    // Its node is going anyway, and SIGTERM makes it save every commit until then.
    let is_doomed = pod_state::node(pod).is_some_and(|node| observed.doomed_nodes.contains_key(node));
    !(is_doomed && has_checkpoints && ledger.is_adapting())
}

fn has_only_sidecars_left(pod: &Pod) -> bool {
    let mut states = pod_state::containers(pod).iter().filter_map(|container| container.state.as_ref());
    pod_state::trainer(pod).is_some_and(|trainer| trainer.terminated.is_some())
        && states.any(|state| state.terminated.is_none())
}
