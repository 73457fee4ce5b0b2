//! Runs the membership's state machine, with the job's spec as its policy.

use roundel_api::{self as api, HorovodJob};
use roundel_membership::machine::{
    self, AbortCause, DesiredWorkers, FailureAction, Inputs, MembershipState, RestartPolicy, Size, Step,
    Worker,
};

use super::{goodput, incidents, node_records, stalls};
use crate::actions::Actions;
use crate::event::EventReason;
use crate::observed::Observed;
use crate::render::message;
use crate::state::State;
use crate::text::counted;

/// Makes one step, and records its incidents.
pub fn advance(
    job: &HorovodJob,
    state: &mut State,
    workers: &[Worker],
    abort: Option<AbortCause>,
    observed: &Observed,
    actions: &mut Actions,
) -> Step {
    let spec = &job.spec;
    let stall = stalls::overdue(job, state, observed);
    let action_on = |exit_code| match spec.action_on(exit_code) {
        api::FailureAction::Ignore => FailureAction::Ignore,
        api::FailureAction::Count => FailureAction::Count,
        api::FailureAction::FailJob => FailureAction::FailJob,
    };
    let inputs = Inputs {
        workers,
        size: Size {
            desired: DesiredWorkers::Exactly(spec.desired_workers() as usize),
            min_workers: spec.min_replicas.map(|min| min as usize),
            min_ranks: None,
            max_workers: spec.max_replicas.map(|max| max as usize),
        },
        restart_policy: RestartPolicy::OnFailure { backoff_limit: spec.backoff_limit, action_on: &action_on },
        kept_work: goodput::kept_work(state),
        saved_step: state.saved_step(),
        stall: stall.as_ref(),
        abort,
        listening_since: observed.listening_since,
        now: observed.now,
    };
    let step = machine::step(&state.membership, &inputs);
    actions.wake_by(step.wake_at, observed.now);
    // The old records still have the node of a member that this step has lost.
    for incident in &step.incidents {
        incidents::record(incident, state, observed, actions);
    }
    state.member_nodes = node_records::of_members(step.state.members(), state, observed);
    state.membership = step.state.clone();
    step
}

/// Emits the Event for a new attempt, or for a new membership that the job's owner would notice.
pub fn announce_change(state: &State, before: &MembershipState, actions: &mut Actions) {
    let after = &state.membership;
    let Some(first) = after
        .members()
        .first()
        .filter(|_| after.membership_id() != before.membership_id() && !state.is_finished())
    else {
        return;
    };
    let has_moved = before.members().first().is_some_and(|old| old.worker != first.worker);
    if after.attempt() != before.attempt() {
        actions.emit(EventReason::Started, &message::activity(state).message);
    } else if has_moved || after.world_size() != before.world_size() {
        let note = format!(
            "From {} to {} in membership {}. Rank 0 is {} pod {}.",
            before.world_size(),
            counted(after.world_size(), "rank"),
            after.membership_id(),
            if has_moved { "now" } else { "still" },
            first.worker
        );
        actions.emit(EventReason::Resized, &note);
    }
}
