//! What a process has heard from its agent, and what follows from that. There is no I/O here.

use std::sync::Arc;

use roundel_checkpoint::Role as CheckpointRole;
use roundel_engine::{Error, Result};
use roundel_membership::{AgentEvent, MembershipId, Rank, RankAssignment, Role};

const LEFT_LAUNCHER: &str = "this rank has left its launcher";

/// How near the process is to being ended. It only ever rises.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Termination {
    None,
    /// The worker is being taken away, and trains on until the membership lets it go.
    Noticed,
    /// The process should exit at its next commit.
    StopRequested,
}

/// How much longer the job can give this process a membership. It only ever rises.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum JobPhase {
    Running,
    /// Some rank has exited 0, so no further membership can form.
    Finishing,
    /// The connection to the agent has ended.
    Disconnected,
}

/// How far an engine has come in reaching its peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MeshPhase {
    Connecting,
    Connected,
}

/// Whether a process holds the job's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SyncStatus {
    Unsynced,
    Synced,
}

/// What the view demands of an engine.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum EngineOrder {
    /// Fail every collective, for this reason.
    Abort(&'static str),
    /// Stop waiting for peers that have not connected, for this reason.
    StopConnecting(&'static str),
}

/// What has become of a request for the next membership.
pub(crate) enum Admission {
    Pending,
    Admitted(Arc<RankAssignment>),
    /// The process is no longer wanted.
    Dismissed,
}

pub(crate) struct MembershipView {
    /// The newest, which may be of a later membership than the engine's.
    pub(crate) assignment: Arc<RankAssignment>,
    termination: Termination,
    phase: JobPhase,
}

impl MembershipView {
    pub(crate) fn new(assignment: RankAssignment) -> Self {
        Self { assignment: Arc::new(assignment), termination: Termination::None, phase: JobPhase::Running }
    }

    pub(crate) fn apply(&mut self, event: AgentEvent) {
        match event {
            AgentEvent::Reassigned(assignment) => self.assignment = Arc::new(assignment),
            AgentEvent::Finishing => self.phase = self.phase.max(JobPhase::Finishing),
            AgentEvent::TerminationNotice => self.termination = self.termination.max(Termination::Noticed),
            AgentEvent::StopRequested => self.termination = Termination::StopRequested,
        }
    }

    pub(crate) fn disconnect(&mut self) {
        self.phase = JobPhase::Disconnected;
    }

    pub(crate) fn is_stop_requested(&self) -> bool {
        self.termination == Termination::StopRequested
    }

    fn elastic_role(&self) -> Option<Role> {
        self.assignment.membership.elastic.map(|elastic| elastic.role)
    }

    pub(crate) fn checkpoint_role(&self) -> CheckpointRole {
        match self.elastic_role().unwrap_or(Role::Member) {
            _ if self.assignment.rank() != Rank(0) => CheckpointRole::Standby,
            Role::Joiner | Role::Leaver => CheckpointRole::Standby,
            Role::Member if self.termination == Termination::None => CheckpointRole::Periodic,
            Role::Member | Role::BelowMinimum => CheckpointRole::Urgent,
        }
    }

    /// What the engine of the membership `id` must do, if anything.
    pub(crate) fn order_for(&self, id: MembershipId, mesh: MeshPhase) -> Option<EngineOrder> {
        let newest = &self.assignment.membership;
        if self.phase == JobPhase::Disconnected {
            Some(EngineOrder::Abort(LEFT_LAUNCHER))
        } else if newest.elastic.is_some_and(|elastic| id < elastic.min_valid_id) {
            Some(EngineOrder::Abort("the job has lost a worker"))
        } else if mesh == MeshPhase::Connecting && (id < newest.membership_id || self.is_stop_requested()) {
            // The other ranks may have skipped this membership.
            Some(EngineOrder::Abort("the membership has changed again"))
        } else if self.phase == JobPhase::Finishing {
            Some(EngineOrder::StopConnecting("it has not connected, and a rank has already exited"))
        } else {
            None
        }
    }

    /// Whether the process is a member of a membership after `last`.
    pub(crate) fn admission(&self, last: MembershipId, status: SyncStatus) -> Result<Admission> {
        match (self.phase, self.elastic_role()) {
            (JobPhase::Disconnected, _) => Err(Error::ShutDown(LEFT_LAUNCHER.into())),
            (_, None | Some(Role::Leaver)) => Ok(Admission::Dismissed),
            _ if self.is_stop_requested() => Ok(Admission::Dismissed),
            (JobPhase::Finishing, _) => match status {
                SyncStatus::Unsynced => Ok(Admission::Dismissed),
                SyncStatus::Synced => Err(Error::PeerLost("another rank has finished".into())),
            },
            (JobPhase::Running, Some(Role::Member)) if self.assignment.membership.membership_id > last => {
                Ok(Admission::Admitted(self.assignment.clone()))
            }
            (JobPhase::Running, Some(_)) => Ok(Admission::Pending),
        }
    }
}

#[cfg(test)]
mod tests {
    use roundel_membership::{ElasticRole, Host, Membership, MembershipKey};

    use super::*;

    fn assignment(id: u32, slot: usize, role: Role, min_valid_id: u32) -> RankAssignment {
        let membership = Membership {
            membership_id: MembershipId(id),
            key: MembershipKey(Vec::new()),
            hosts: vec![Host { address: [127, 0, 0, 1].into(), ports: vec![0; 2] }],
            position: 0,
            elastic: Some(ElasticRole { role, min_valid_id: MembershipId(min_valid_id), desired_workers: 0 }),
            checkpointed: false,
            saved_step: None,
        };
        RankAssignment { membership, slot, session: 0, order: Vec::new() }
    }

    #[test]
    fn only_rank_0_saves_and_it_hurries_when_the_state_is_in_danger() {
        let role_of = |slot, role| MembershipView::new(assignment(1, slot, role, 1)).checkpoint_role();
        assert_eq!(role_of(1, Role::Member), CheckpointRole::Standby);
        assert_eq!(role_of(0, Role::Leaver), CheckpointRole::Standby);
        assert_eq!(role_of(0, Role::BelowMinimum), CheckpointRole::Urgent);

        let mut view = MembershipView::new(assignment(1, 0, Role::Member, 1));
        assert_eq!(view.checkpoint_role(), CheckpointRole::Periodic);
        view.apply(AgentEvent::TerminationNotice);
        assert_eq!(view.checkpoint_role(), CheckpointRole::Urgent);
    }

    #[test]
    fn a_resize_spares_a_connected_engine_and_a_lost_worker_does_not() {
        let mut view = MembershipView::new(assignment(2, 0, Role::Member, 1));
        assert_eq!(view.order_for(MembershipId(1), MeshPhase::Connected), None);
        assert!(matches!(
            view.order_for(MembershipId(1), MeshPhase::Connecting),
            Some(EngineOrder::Abort(_))
        ));
        view.apply(AgentEvent::Reassigned(assignment(3, 0, Role::Member, 3)));
        assert!(matches!(view.order_for(MembershipId(1), MeshPhase::Connected), Some(EngineOrder::Abort(_))));
    }

    #[test]
    fn a_joiner_of_a_finishing_job_exits_cleanly_and_a_holder_of_the_state_does_not() {
        let mut view = MembershipView::new(assignment(1, 1, Role::Joiner, 1));
        assert!(matches!(view.admission(MembershipId(0), SyncStatus::Unsynced), Ok(Admission::Pending)));
        view.apply(AgentEvent::Finishing);
        assert!(matches!(view.admission(MembershipId(0), SyncStatus::Unsynced), Ok(Admission::Dismissed)));
        assert!(view.admission(MembershipId(0), SyncStatus::Synced).is_err());
    }
}
