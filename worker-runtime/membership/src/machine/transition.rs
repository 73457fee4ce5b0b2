//! One decision while it is being made. Each stage's file adds its own methods.

use std::collections::HashSet;
use std::time::Duration;

use super::incident::Incident;
use super::inputs::{DesiredWorkers, Inputs, Worker, WorkerHealth};
use super::protection;
use super::state::{Elasticity, Member, MembershipState, Quorum, count_ranks};
use crate::{Timestamp, WorkerId};

/// Workers that come within this time of each other cost one membership.
pub(super) const JOIN_WINDOW: Duration = Duration::from_secs(10);

pub(super) struct Transition<'a> {
    pub(super) inputs: &'a Inputs<'a>,
    /// How many workers a membership should have.
    pub(super) desired: usize,
    pub(super) state: MembershipState,
    pub(super) incidents: Vec<Incident>,
    pub(super) dropped: Vec<WorkerId>,
    pub(super) wake_at: Option<Timestamp>,
}

impl<'a> Transition<'a> {
    pub(super) fn new(state: &MembershipState, inputs: &'a Inputs<'a>) -> Self {
        let desired = match (inputs.size.desired, &state.elasticity) {
            (DesiredWorkers::Exactly(count), _) => count,
            (DesiredWorkers::AllPresent, Elasticity::NotEntered { initial_workers })
                if !protection::is_protected(inputs.workers) =>
            {
                *initial_workers
            }
            (DesiredWorkers::AllPresent, _) => {
                inputs.workers.iter().filter(|worker| worker.health == WorkerHealth::Present).count().max(1)
            }
        };
        Self {
            inputs,
            desired,
            state: state.clone(),
            incidents: Vec::new(),
            dropped: Vec::new(),
            wake_at: None,
        }
    }

    /// Whether `deadline` has come. If not, the next decision is due by then.
    pub(super) fn is_past(&mut self, deadline: Timestamp) -> bool {
        if self.inputs.now < deadline {
            self.wake_at = Some(self.wake_at.map_or(deadline, |earlier| earlier.min(deadline)));
        }
        self.inputs.now >= deadline
    }

    /// Whether processes may be started. If not, the next decision is due once they may.
    pub(super) fn is_backoff_over(&mut self) -> bool {
        self.state.backoff_until.is_none_or(|until| self.is_past(until))
    }

    /// The workers that are ready, up to the desired number.
    pub(super) fn ready_workers(&self) -> Vec<Member> {
        self.inputs.workers.iter().filter_map(Worker::as_member).take(self.desired).collect()
    }

    /// The workers whose processes have not been started in this attempt, and that await no blame.
    pub(super) fn unstarted_workers(&self) -> Vec<&'a Worker> {
        let started = self.state.everyone().map(|member| &member.worker);
        let known: HashSet<_> = started.chain(self.state.terminating()).collect();
        self.inputs.workers.iter().filter(|worker| !known.contains(&worker.id)).collect()
    }

    /// Whether `members` are enough to train on.
    pub(super) fn quorum(&self, members: &[Member]) -> Quorum {
        let size = self.inputs.size;
        let min_workers = size.min_workers.map_or(self.desired, |min| min.min(self.desired));
        if members.len() >= min_workers.max(1) && size.min_ranks.is_none_or(|min| count_ranks(members) >= min)
        {
            Quorum::Met
        } else {
            Quorum::BelowMinimum
        }
    }

    /// Whether a newcomer's failure leaves the job as it was. A job below its minimum would wait for ever,
    /// unless it only waits for successors: to fail it would destroy the state for the sake of an edit.
    pub(super) fn excuses_newcomers(&self, quorum: Quorum) -> bool {
        quorum == Quorum::Met
            || self.inputs.workers.iter().any(|worker| worker.health == WorkerHealth::Superseded)
    }
}
