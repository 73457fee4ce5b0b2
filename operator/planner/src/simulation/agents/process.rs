//! What a modelled training process knows, which is only what its supervisor has told it.

use roundel_membership::{AgentEvent, ElasticStatus, RankAssignment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProcessState {
    /// It has not called `init` yet.
    Starting,
    Running,
    /// It is to save its next commit and exit.
    AskedToStop,
    /// It has got a signal, and has no handler for it.
    Signalled,
    Exited(i32),
}

pub(super) struct ModelProcess {
    pub(super) state: ProcessState,
    pub(super) assignment: RankAssignment,
    /// Some rank has exited 0.
    pub(super) finishing: bool,
    /// How far it has come in `elastic.run`.
    pub(super) progress: Option<ElasticStatus>,
}

impl ModelProcess {
    pub(super) fn new(assignment: RankAssignment) -> Self {
        Self { state: ProcessState::Starting, assignment, finishing: false, progress: None }
    }

    pub(super) fn is_alive(&self) -> bool {
        !matches!(self.state, ProcessState::Exited(_))
    }

    pub(super) fn hear(&mut self, message: AgentEvent) {
        match message {
            AgentEvent::Finishing => self.finishing = true,
            AgentEvent::Reassigned(assignment) => self.assignment = assignment,
            AgentEvent::StopRequested => self.state = ProcessState::AskedToStop,
            // This only makes a script save more often, and the elastic one keeps no checkpoints.
            AgentEvent::TerminationNotice => {}
        }
    }
}
