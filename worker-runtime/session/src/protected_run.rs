//! A trainer, such as Lightning's, that knows nothing of faults. Its processes are restarted for each,
//! and go on from a snapshot in their worker's memory, or else from a checkpoint.
//!
//! Python takes the snapshots. Each is a commit here, so steps, goodput and checkpoints work as for
//! `elastic.run`.

use std::sync::Arc;
use std::time::Instant;

use roundel_checkpoint::{Checkpointer, Demand, LastSave, Progress};
use roundel_engine::SetId;
use roundel_membership::ProcessEvent;

use crate::checkpointing::{Checkpointing, set_up_checkpointer};
use crate::{Result, Runtime, Session, State};

/// What all ranks do between two steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// They take the next step.
    Train,
    /// They take a snapshot first.
    Snapshot,
    /// They take a snapshot and exit.
    Stop,
}

/// One call of a trainer's `train` or `fit`.
pub struct ProtectedRun {
    runtime: Arc<Runtime>,
    session: Arc<Session>,
    state: Box<dyn State>,
}

impl ProtectedRun {
    /// `state` has been imported from a checkpoint, or saved, whenever it is committed here.
    pub fn new(
        runtime: Arc<Runtime>,
        state: Box<dyn State>,
        checkpointing: Option<Checkpointing>,
    ) -> Result<Self> {
        let session = runtime.session()?;
        if let Some(checkpointing) = checkpointing {
            set_up_checkpointer(&runtime, &session, &*state, checkpointing)?;
        }
        Ok(Self { runtime, session, state })
    }

    /// Tells the job's owner that a trainer runs unprotected, and why.
    pub fn refuse(runtime: &Runtime, obstacle: String) -> Result<()> {
        runtime.session()?.agent().send(&ProcessEvent::Unprotected(Some(obstacle)));
        Ok(())
    }

    fn checkpointer(&self) -> Option<&Checkpointer> {
        self.runtime.checkpointer_of(&*self.state)
    }

    /// For rank 0: imports the run's checkpoint, unless a snapshot of `held_step` is as far. Gives the
    /// progress of one that it has imported.
    pub fn resume(&self, held_step: Option<u64>) -> Result<Option<Progress>> {
        let Some(checkpointer) = self.checkpointer() else { return Ok(None) };
        if let Some(held) = held_step {
            let stored = checkpointer.stored_step();
            if stored < Some(held) {
                // The interval begins anew in each process, so frequent faults would put every save off.
                checkpointer.save_next_commit();
            }
            if stored <= Some(held) {
                return Ok(None);
            }
        }
        let mut resumed = None;
        checkpointer.resume(self.runtime.launch_id(), |progress| {
            resumed = Some(progress);
            Result::Ok(())
        })?;
        Ok(resumed)
    }

    /// Says at which numbers of ranks the trainer can go on. If this is none of them, a stop will follow.
    pub fn announce(&self, sizes: Vec<u32>) {
        self.session.agent().send(&ProcessEvent::Protected(sizes));
    }

    /// Says that this worker has the snapshot that the job goes on from.
    pub fn report_snapshot(&self) {
        self.session.agent().send(&ProcessEvent::HoldsSnapshot);
    }

    /// Training goes on from `progress`, and saves a first snapshot. It had once come to `reached_step`.
    pub fn start(&self, progress: Progress, reached_step: u64) -> Result<()> {
        {
            let mut steps = self.runtime.steps.lock();
            steps.start_from(Progress { step: reached_step, ..progress }, Instant::now());
            steps.roll_back(progress, Instant::now());
        }
        self.commit()?;
        self.report_snapshot();
        if let Some(checkpointer) = self.checkpointer() {
            checkpointer.start(self.runtime.launch_id(), self.session.topology().size)?;
        }
        Ok(())
    }

    /// A collective. Gives the most that any rank asks for, so that no rank goes by its own clock.
    pub fn agree(&self, wanted: Next) -> Result<Next> {
        let checkpointer = self.checkpointer();
        checkpointer.map(Checkpointer::check_health).transpose()?;
        let own = if self.is_stop_requested() {
            Next::Stop
        } else if checkpointer.is_some_and(|each| each.demand() == Demand::Checkpoint) {
            wanted.max(Next::Snapshot)
        } else {
            wanted
        };
        let agreed = self.session.allreduce_max(SetId::GLOBAL, "protection.step", &[own as i64])?[0];
        Ok([Next::Stop, Next::Snapshot]
            .into_iter()
            .find(|next| *next as i64 == agreed)
            .unwrap_or(Next::Train))
    }

    /// Has the state save a snapshot.
    pub fn commit(&self) -> Result<()> {
        self.runtime.replace_commit(self.state.last_commit(), || self.state.save())
    }

    /// Whether the agent has asked this process to stop.
    pub fn is_stop_requested(&self) -> bool {
        self.session.agent().is_stop_requested()
    }

    /// Saves the last snapshot in a checkpoint, and reports the last steps.
    pub fn save(&self, last_save: LastSave) -> Result<()> {
        self.runtime.report_last_steps();
        Ok(self.checkpointer().map_or(Ok(()), |checkpointer| checkpointer.stop(last_save))?)
    }

    /// From now on the process is stopped like any other.
    pub fn end(&self) {
        self.session.agent().send(&ProcessEvent::Unprotected(None));
    }

    /// Says that this process is about to exit for the loss of a peer.
    pub fn report_lost_peer(&self) {
        self.runtime.report_last_steps();
        self.session.agent().send(&ProcessEvent::PeerLost);
    }
}
