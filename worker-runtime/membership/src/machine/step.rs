//! The one function that changes the state.

use std::collections::HashMap;

use super::elastic::Participants;
use super::incident::Incident;
use super::inputs::Inputs;
use super::member_status::MemberStatus;
use super::state::{FailureCause, MembershipState, Stage};
use super::transition::Transition;
use crate::{Timestamp, WorkerId};

/// One decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The new state.
    pub state: MembershipState,
    /// The failures and losses that were decided. Each is given exactly once.
    pub incidents: Vec<Incident>,
    /// Members that did not stop when told, or no longer answer. The driver should replace them.
    pub dropped: Vec<WorkerId>,
    /// When to decide again even if nothing changes.
    pub wake_at: Option<Timestamp>,
}

/// Makes at most one transition. Call it again when the revision has changed.
pub fn step(state: &MembershipState, inputs: &Inputs<'_>) -> Step {
    let mut transition = Transition::new(state, inputs);
    if !state.stage.is_final() {
        transition.advance(state);
    }
    let Transition { state: mut next, incidents, dropped, wake_at, .. } = transition;
    if next != *state {
        next.revision += 1;
    }
    Step { state: next, incidents, dropped, wake_at }
}

impl Transition<'_> {
    fn advance(&mut self, before: &MembershipState) {
        self.explain_terminations();
        if self.state.terminations.len() == before.terminations.len() {
            self.follow_workers(before);
        }
        if self.state == *before && before.stage.runs_processes() {
            match self.inputs.stall {
                Some(stall) => self.stop_stalled(stall.clone()),
                None => self.expire_failures(),
            }
        }
        if let Some(cause) = self.inputs.abort
            && !self.state.stage.is_final()
        {
            self.state.stage = Stage::Failed { cause: FailureCause::Aborted(cause) };
        }
        self.state.saved_step = self.inputs.saved_step;
    }

    fn follow_workers(&mut self, before: &MembershipState) {
        let workers: HashMap<_, _> = self.inputs.workers.iter().map(|worker| (&worker.id, worker)).collect();
        let members: Vec<_> = before
            .ranked()
            .map(|(rank, member)| {
                MemberStatus::of(member, rank, workers.get(&member.worker).copied(), before.attempt)
            })
            .collect();
        let (members, others) = members.split_at(before.members.len());
        let (joiners, leavers) = others.split_at(before.joiners().len());
        match before.stage {
            Stage::WaitingForWorkers { enough_since } => self.start_attempt(enough_since),
            Stage::Running => {
                self.notice_elastic_run(members);
                match self.adaptable_run(members) {
                    Some(run) => self.adapt(run, &Participants { members, joiners, leavers }),
                    None => self.supervise(members),
                }
            }
            Stage::Finishing => self.supervise(members),
            Stage::Stopping { since, cause } => self.await_stop(members, since, cause),
            Stage::Complete | Stage::Failed { .. } => {}
        }
    }
}
