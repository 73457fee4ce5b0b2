//! `hvd.elastic.run`: carries a state through the memberships of a job, and into checkpoints.
//!
//! The caller owns the loop and runs the training function:
//!
//! ```text
//! repeat:
//!     advance() -> Train:  call the training function
//!                  Return: return what it last returned
//!                  Exit:   end the process with code 0
//!     if either of those was interrupted: recover(why) -> Continue | Propagate
//! close()
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use roundel_checkpoint::{Assurance, Checkpointer, Holding, LastSave, Progress};
use roundel_engine::{ErrorKind, SetId};
use roundel_membership::Activity;

use crate::checkpointing::{Checkpointing, set_up_checkpointer};
use crate::membership_view::SyncStatus;
use crate::replica_checker::Occasion;
use crate::{AfterSync, Decision, Error, Result, Runtime, Session, State, Version};

const SHARDS_NEED_CHECKPOINTS: &str = "A sharded state can follow a change of workers only through a checkpoint. \
    Set spec.checkpoint or ROUNDEL_CHECKPOINT, or give the job a fixed size.";

/// What the caller of [`ElasticLoop::advance`] must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Call the training function from the top. The state is synced and committed.
    Train,
    /// Return what the training function has returned last.
    Return,
    /// End the process with code 0, since the job no longer wants it.
    Exit,
}

/// Why training, or [`ElasticLoop::advance`], was cut short.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// A membership check has not said to continue. Every rank's state is valid.
    MembershipChanged {
        /// Whether this rank can do without a sync. One that needs it, such as a joiner, says so itself.
        skip_sync: bool,
    },
    /// A collective has failed, and may work in a new membership.
    RetryableFailure,
    /// A collective has failed, and would fail again.
    NonRetryableFailure,
    /// Some ranks cannot take over the state of rank 0.
    IncompatibleState {
        /// Those ranks.
        ranks: Vec<usize>,
        /// A sentence on the first of them.
        description: String,
    },
}

/// What becomes of an [`Interruption`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// It has been dealt with. Call [`ElasticLoop::advance`].
    Continue,
    /// It ends the loop, as an error.
    Propagate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// The job has a fixed size and no checkpoints, so the state is only synced once, and compared.
    SyncOnly,
    /// The job has a fixed size, and its last commit is saved when it is stopped.
    Checkpointed,
    /// A lost rank takes its shards along, so the job is restarted as a whole and from a checkpoint, even if
    /// it may change its size. The ranks save together, when training returns and when they are stopped.
    Sharded,
    /// The job goes on in a new membership, with or without checkpoints.
    Elastic,
}

/// Whether this rank asks for the state of rank 0. If any does, all take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SyncRequest {
    Needed,
    NotNeeded,
}

/// Where the training function stood when its membership ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Training {
    Unfinished,
    Returned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Between two memberships.
    Reconfiguring(SyncRequest, Training),
    /// In a membership, and agreeing on the state.
    Syncing(SyncRequest),
    /// The caller runs the training function.
    Training,
    /// That has returned, and its result is being committed.
    Finishing,
    Finished,
    Dismissed,
}

/// One call of a function that `hvd.elastic.run` has wrapped.
pub struct ElasticLoop {
    runtime: Arc<Runtime>,
    state: Box<dyn State>,
    mode: Mode,
    phase: Phase,
    status: SyncStatus,
}

impl ElasticLoop {
    /// It calls no collective. If it succeeds, the loop must be [closed](Self::close).
    pub fn new(
        runtime: Arc<Runtime>,
        state: Box<dyn State>,
        checkpointing: Option<Checkpointing>,
    ) -> Result<Self> {
        let session = runtime.session()?;
        if let Some(checkpointing) = checkpointing {
            set_up_checkpointer(&runtime, &session, &*state, checkpointing)?;
        }
        let mode = match runtime.checkpointer_of(&*state).map(Checkpointer::holding) {
            Some(Holding::Sharded) => Mode::Sharded,
            None if session.is_elastic() && state.holding()? == Holding::Sharded => {
                return Err(Error::InvalidLaunch(SHARDS_NEED_CHECKPOINTS.into()));
            }
            _ if session.is_elastic() => Mode::Elastic,
            Some(Holding::Whole) => Mode::Checkpointed,
            None => Mode::SyncOnly,
        };
        let phase = if session.is_admitted() {
            Phase::Syncing(SyncRequest::Needed)
        } else {
            Phase::Reconfiguring(SyncRequest::Needed, Training::Unfinished)
        };
        Ok(Self { runtime, state, mode, phase, status: SyncStatus::Unsynced })
    }

    /// Runs the protocol until it is the caller's turn. After [`Action::Train`], calling this says that
    /// the training function has returned.
    pub fn advance(&mut self) -> Result<Action> {
        loop {
            match self.phase {
                Phase::Reconfiguring(request, _) => self.reconfigure(request)?,
                Phase::Syncing(request) => {
                    self.sync(request)?;
                    self.enter(Phase::Training);
                    return Ok(Action::Train);
                }
                Phase::Training => self.enter(Phase::Finishing),
                Phase::Finishing => self.finish()?,
                Phase::Finished => {
                    if self.mode == Mode::Elastic {
                        self.runtime.session()?.report_synced(Activity::Left);
                    }
                    return Ok(Action::Return);
                }
                Phase::Dismissed => return Ok(Action::Exit),
            }
        }
    }

    /// Decides whether the loop goes on after `interruption`, and if so brings the state to a commit.
    pub fn recover(&mut self, interruption: Interruption) -> Result<Recovery> {
        tracing::debug!("the elastic loop was interrupted in {:?} by {interruption:?}", self.phase);
        match (self.mode, self.phase) {
            (Mode::Sharded, Phase::Training)
                if matches!(interruption, Interruption::MembershipChanged { .. }) =>
            {
                self.save_shards_and_stop()
            }
            (Mode::Checkpointed | Mode::Sharded, Phase::Training) => self.stop_if_requested(&interruption),
            (Mode::Elastic, Phase::Syncing(_) | Phase::Training) => {
                self.leave_membership(interruption, Training::Unfinished)
            }
            (Mode::Elastic, Phase::Finishing) => self.leave_membership(interruption, Training::Returned),
            // Only the last check has failed on this rank, and a rank that passed it has finished the job.
            (Mode::Elastic, Phase::Reconfiguring(_, Training::Returned)) => {
                self.enter(Phase::Finished);
                Ok(Recovery::Continue)
            }
            _ => Ok(Recovery::Propagate),
        }
    }

    /// Saves the last commit in a checkpoint, however the loop has ended.
    pub fn close(&self, last_save: LastSave) -> Result<()> {
        self.runtime.replicas.unwatch(&*self.state);
        Ok(self.checkpointer().map_or(Ok(()), |checkpointer| checkpointer.stop(last_save))?)
    }

    fn checkpointer(&self) -> Option<&Checkpointer> {
        self.runtime.checkpointer_of(&*self.state)
    }

    fn enter(&mut self, phase: Phase) {
        tracing::debug!("the elastic loop goes from {:?} to {phase:?}", self.phase);
        self.phase = phase;
    }

    fn reconfigure(&mut self, request: SyncRequest) -> Result<()> {
        if self.runtime.enter_next_membership(self.status)?.is_none() {
            self.enter(Phase::Dismissed);
            return Ok(());
        }
        self.enter(Phase::Syncing(request));
        self.state.reset()
    }

    /// Brings every rank to the state of rank 0, which at the start may come from a checkpoint.
    fn sync(&mut self, request: SyncRequest) -> Result<()> {
        let runtime = &self.runtime;
        let session = runtime.session()?;
        let mut own = SyncPlan {
            needs_sync: request == SyncRequest::Needed || runtime.replicas.is_changed_by_script(),
            skips_comparisons: !session.compares_replicas() || self.state.replicas(Version::Live)?.is_none(),
            ..SyncPlan::default()
        };
        let resumed = self.resume(&session)?;
        if session.topology().rank == 0 {
            own.needs_reset = resumed.is_some_and(|ranks| ranks != session.topology().size as u64);
            own.launch_id = runtime.launch_id();
            own.progress = runtime.progress();
        }
        let plan = own.agree(&session)?;
        runtime.adopt_launch_id(plan.launch_id);
        if !plan.skips_comparisons {
            runtime.replicas.compare_before_sync(&session, &*self.state, self.checkpointer())?;
        }
        if plan.needs_reset {
            self.state.reset()?;
        }
        if plan.needs_sync {
            self.state.sync(if self.mode == Mode::SyncOnly {
                AfterSync::Train
            } else {
                AfterSync::Commit
            })?;
        }
        runtime.steps.lock().start_from(plan.progress, Instant::now());
        // All ranks now hold the same, so this commit needs no comparison.
        runtime.replicas.unwatch(&*self.state);
        if self.mode != Mode::SyncOnly {
            runtime.commit_locally(&*self.state)?;
        }
        if !plan.skips_comparisons && session.topology().size > 1 {
            runtime.replicas.watch(&*self.state, session.membership_id());
        }
        self.status = SyncStatus::Synced;
        // The operator restarts no job for an edit while its ranks have the only copy of the state.
        // A job that never hears of a synced rank is restarted as a whole, which is what shards need.
        if matches!(self.mode, Mode::SyncOnly | Mode::Elastic) {
            session.report_synced(Activity::Training);
        }
        if let Some(checkpointer) = self.checkpointer() {
            checkpointer.start(plan.launch_id, session.topology().size)?;
        }
        Ok(())
    }

    /// Gives the number of ranks that saved the checkpoint, if the state has now been loaded from one.
    fn resume(&self, session: &Session) -> Result<Option<u64>> {
        let commit = |progress| {
            self.runtime.steps.lock().start_from(progress, Instant::now());
            self.runtime.commit_locally(&*self.state)
        };
        match self.checkpointer() {
            Some(checkpointer) if self.mode == Mode::Sharded => {
                checkpointer.resume_shards(session, self.runtime.launch_id(), commit)
            }
            Some(checkpointer) if session.topology().rank == 0 => {
                checkpointer.resume(self.runtime.launch_id(), commit)
            }
            _ => Ok(None),
        }
    }

    /// A collective, if the state is sharded.
    fn save_last_shards(&self) -> Result<()> {
        let Some(checkpointer) = self.runtime.checkpointer_of_shards(&*self.state) else { return Ok(()) };
        checkpointer.save_last_shards(&*self.runtime.session()?, self.runtime.progress().step)
    }

    /// All ranks have learnt at one check that some have been asked to stop.
    fn save_shards_and_stop(&mut self) -> Result<Recovery> {
        self.runtime.commit_locally(&*self.state)?;
        self.save_last_shards()?;
        let session = self.runtime.session()?;
        if !session.agent().is_stop_requested() {
            // To exit with 0 unasked would say that training is complete. This ends when the others have left.
            let left = session.allreduce_max(SetId::GLOBAL, "elastic.stop", &[0]);
            if !session.agent().is_stop_requested() {
                return Ok(left.map(|_| Recovery::Propagate)?);
            }
        }
        self.enter(Phase::Dismissed);
        Ok(Recovery::Continue)
    }

    fn finish(&mut self) -> Result<()> {
        if self.mode == Mode::SyncOnly {
            self.compare_unless_peers_are_gone()?;
        } else {
            self.runtime.commit_with_all_ranks(&*self.state, Occasion::End)?;
            self.save_last_shards()?;
        }
        // A rank that failed in the last step, or has just been admitted, must still find the others.
        if self.mode == Mode::Elastic && self.runtime.check_membership(&*self.state)? != Decision::Continue {
            self.runtime.commit_locally(&*self.state)?;
            self.enter(Phase::Reconfiguring(SyncRequest::NotNeeded, Training::Returned));
        } else {
            self.enter(Phase::Finished);
        }
        Ok(())
    }

    /// Where nothing is committed at the end, a rank is free to exit or shut down in the training function.
    fn compare_unless_peers_are_gone(&self) -> Result<()> {
        match self.runtime.compare_replicas(&*self.state, Occasion::End) {
            Err(Error::NotInitialized) => Ok(()),
            Err(Error::Engine(error)) if error.kind() == ErrorKind::Recoverable => Ok(()),
            compared => compared,
        }
    }

    /// Ranks hear of a stop at different times, so one may meet it as the failure of a collective.
    fn stop_if_requested(&mut self, interruption: &Interruption) -> Result<Recovery> {
        // Ranks that have parted give their last commit up, which must not pass for a clean stop.
        let has_parted = *interruption == Interruption::NonRetryableFailure
            && self.runtime.assurance(&*self.state) == Assurance::InDoubt;
        if has_parted || !self.runtime.session()?.agent().is_stop_requested() {
            return Ok(Recovery::Propagate);
        }
        if let Interruption::MembershipChanged { .. } = interruption {
            self.runtime.commit_locally(&*self.state)?;
        }
        self.enter(Phase::Dismissed);
        Ok(Recovery::Continue)
    }

    fn leave_membership(&mut self, interruption: Interruption, training: Training) -> Result<Recovery> {
        let request = match interruption {
            Interruption::MembershipChanged { skip_sync } => {
                // Without a commit before it, a failure during the change would lose the steps since.
                self.runtime.commit_locally(&*self.state)?;
                if skip_sync { SyncRequest::NotNeeded } else { SyncRequest::Needed }
            }
            Interruption::NonRetryableFailure => return Ok(Recovery::Propagate),
            Interruption::RetryableFailure => self.roll_back()?,
            // A rank that cannot take over the state ends with the reason, and the others go on without it.
            Interruption::IncompatibleState { ranks, description } => {
                let rank = self.runtime.session()?.topology().rank;
                if rank == 0 {
                    tracing::warn!("{description} It is turned away.");
                }
                if ranks.contains(&rank) {
                    return Ok(Recovery::Propagate);
                }
                self.roll_back()?
            }
        };
        self.enter(Phase::Reconfiguring(request, training));
        Ok(Recovery::Continue)
    }

    /// Ranks may be left at different commits, so a rollback always needs a sync.
    fn roll_back(&self) -> Result<SyncRequest> {
        self.runtime.session()?.stop_engine()?;
        self.state.restore()?;
        if let Some(progress) = self.state.last_commit().progress()? {
            tracing::info!(
                "rolled back from step {} to step {}",
                self.runtime.progress().step,
                progress.step
            );
            self.runtime.steps.lock().roll_back(progress, Instant::now());
        }
        Ok(SyncRequest::Needed)
    }
}

/// What the ranks agree on at the start of each membership. Only rank 0 knows all but the first two.
#[derive(Default)]
struct SyncPlan {
    needs_sync: bool,
    skips_comparisons: bool,
    /// The state comes from a checkpoint that another number of ranks has saved.
    needs_reset: bool,
    launch_id: u64,
    progress: Progress,
}

impl SyncPlan {
    /// A rank gives 0 for what it does not know, so one maximum settles every field.
    fn agree(self, session: &Session) -> Result<Self> {
        let own = [
            self.needs_sync.into(),
            self.skips_comparisons.into(),
            self.needs_reset.into(),
            self.launch_id as i64,
            self.progress.step as i64,
            self.progress.training_time.as_millis() as i64,
        ];
        let agreed = session.allreduce_max(SetId::GLOBAL, "elastic.sync", &own)?;
        let [needs_sync, skips_comparisons, needs_reset, launch_id, step, milliseconds] =
            std::array::from_fn(|index| agreed[index] as u64);
        Ok(Self {
            needs_sync: needs_sync != 0,
            skips_comparisons: skips_comparisons != 0,
            needs_reset: needs_reset != 0,
            launch_id,
            progress: Progress { step, training_time: Duration::from_millis(milliseconds) },
        })
    }
}
