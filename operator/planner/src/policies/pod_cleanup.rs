//! Which pods to delete, and which to terminate but keep for their logs.

use std::collections::HashSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use roundel_api::HorovodJob;
use roundel_membership::WorkerId;
use roundel_membership::machine::{Stage, WorkerHealth};

use super::lifetime;
use crate::actions::Actions;
use crate::objects::pod_generation;
use crate::observed::Observed;
use crate::pod_status;
use crate::state::State;

/// How long an agent has to hear that its job is over, and to exit by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

/// While rank 0's termination message is awaited, expired pods stay for the time that they have to exit.
pub fn decide(
    job: &HorovodJob,
    state: &State,
    awaits_message: bool,
    observed: &Observed,
    actions: &mut Actions,
) {
    let current: HashSet<_> = state.pods.iter().map(|entry| &entry.name).collect();
    let members: HashSet<_> = state.membership.members().iter().map(|member| &member.worker.0).collect();
    // To delete a pod that has got SIGTERM would hide why it has.
    let unexplained: HashSet<_> = state.membership.terminating().map(|worker| &worker.0).collect();
    let exit_by = state.outcome.as_ref().map(|outcome| outcome.at + EXIT_TIMEOUT);
    let is_overdue = exit_by.is_some_and(|exit_by| exit_by <= observed.now);
    let has_expired =
        actions.is_due(lifetime::pod_expiry(job, state), observed.now) && (is_overdue || !awaits_message);
    for (name, pod) in &observed.pods {
        // A pod of a later generation means that this state is stale.
        if pod.metadata.deletion_timestamp.is_some() || pod_generation(name) > Some(state.pod_generation) {
            continue;
        }
        let is_blamed =
            state.incidents.iter().any(|incident| incident.pod == *name && incident.exit_code.is_some());
        let is_ending = pod_status::health(pod) != WorkerHealth::Present;
        let is_evidence = unexplained.contains(name)
            || (is_ending && is_blamed)
            || (members.contains(name) && (is_ending || observed.is_signalled(name)));
        let is_needed = members.contains(name) && is_member_needed(pod, state, observed);
        // A placed pod's phase can lag behind a short job, and its logs should stay.
        let never_ran =
            pod_status::phase(pod) == "Pending" && (is_overdue || pod_status::node(pod).is_none());
        if !(current.contains(name) || is_evidence || is_needed)
            || (exit_by.is_some() && never_ran)
            || has_expired
        {
            actions.delete.push(name.clone());
        } else if pod_status::has_ended(pod) || pod_status::is_terminated_by_operator(pod) {
            continue;
        } else if has_only_sidecars_left(pod) || is_overdue {
            actions.terminate.push(name.clone());
        } else {
            actions.wake_by(exit_by, observed.now);
        }
    }
}

/// A member that is no longer a current pod may be the last with the state, so no deletion may start
/// its grace period.
fn is_member_needed(pod: &Pod, state: &State, observed: &Observed) -> bool {
    let has_checkpoints = state.checkpoints.is_some();
    if matches!(state.membership.stage(), Stage::Stopping { .. }) {
        let id = WorkerId(pod.name_any());
        let is_saving = match observed.last_report.get(&id) {
            Some(last_report) => last_report
                .report
                .processes
                .iter()
                .any(|process| process.saves_on_stop && process.exit.is_none()),
            // A new leader has yet to hear whether rank 0 is saving.
            None => state.membership.members()[0].worker == id,
        };
        return has_checkpoints && is_saving;
    }
    // A pod whose node is going anyway is deleted, since SIGTERM makes it save every commit until then.
    !(observed.notice_taint(pod).is_some() && has_checkpoints && state.membership.is_adapting())
}

fn has_only_sidecars_left(pod: &Pod) -> bool {
    let mut states = pod_status::containers(pod).iter().filter_map(|container| container.state.as_ref());
    pod_status::trainer(pod).is_some_and(|trainer| trainer.terminated.is_some())
        && states.any(|state| state.terminated.is_none())
}
