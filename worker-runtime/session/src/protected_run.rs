//! A trainer, such as Lightning's, that knows nothing of faults. Its processes are restarted for each,
//! and go on from a snapshot in their worker's memory, or else from a checkpoint.
//!
//! Python takes the snapshots. Each is a commit here, so steps, goodput and checkpoints work as for
//! `elastic.run`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use roundel_checkpoint::{Checkpointer, Demand, LastSave, Progress};
use roundel_engine::{Handle, SetId};
use roundel_membership::ProcessEvent;

use crate::checkpointing::{Checkpointing, set_up_checkpointer};
use crate::session::{max_request, maxima_in};
use crate::{Result, Runtime, Session, State};

/// After a longer step the ranks wait for their vote, since a notice may leave no time for another step.
const MAX_QUICK_STEP: Duration = Duration::from_secs(1);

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

/// The most that any rank has asked for.
struct Verdict {
    next: Next,
    has_slow_steps: bool,
}

enum Vote {
    Unread(Handle),
    /// What it decided has been done.
    Read {
        has_slow_steps: bool,
    },
}

impl Vote {
    const NONE: Self = Self::Read { has_slow_steps: true };
}

/// One call of a trainer's `train` or `fit`.
pub struct ProtectedRun {
    runtime: Arc<Runtime>,
    session: Arc<Session>,
    state: Box<dyn State>,
    /// The last vote, and when it was cast.
    last_vote: Mutex<(Vote, Instant)>,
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
        Ok(Self { runtime, session, state, last_vote: Mutex::new((Vote::NONE, Instant::now())) })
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
                checkpointer.request_save(held);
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
    ///
    /// Waiting for the slowest rank here, as well as for its gradients, would add a few percent to a quick
    /// step. So the vote is then read one step later.
    pub fn agree(&self, wanted: Next) -> Result<Next> {
        let checkpointer = self.checkpointer();
        checkpointer.map(Checkpointer::check_health).transpose()?;
        let now = Instant::now();
        let (last, cast_at) = std::mem::replace(&mut *self.last_vote.lock(), (Vote::NONE, now));
        let Verdict { next: due, has_slow_steps } = match last {
            Vote::Unread(vote) => self.verdict(&vote)?,
            Vote::Read { has_slow_steps } => Verdict { next: Next::Train, has_slow_steps },
        };
        let own = if due == Next::Stop {
            return Ok(due);
        } else if self.is_stop_requested() {
            Next::Stop
        } else if due == Next::Snapshot {
            Next::Train
        } else if checkpointer.is_some_and(|each| each.demand() == Demand::Checkpoint) {
            wanted.max(Next::Snapshot)
        } else {
            wanted
        };
        let numbers = [own as i64, (now - cast_at > MAX_QUICK_STEP).into()];
        let vote = self.session.submit(max_request(SetId::GLOBAL, "protection.step", &numbers))?;
        if !has_slow_steps {
            self.last_vote.lock().0 = Vote::Unread(vote);
            return Ok(due);
        }
        let Verdict { next, has_slow_steps } = self.verdict(&vote)?;
        self.last_vote.lock().0 = Vote::Read { has_slow_steps };
        Ok(due.max(next))
    }

    fn verdict(&self, vote: &Handle) -> Result<Verdict> {
        let maxima = maxima_in(self.session.wait(vote)?);
        let next = [Next::Stop, Next::Snapshot].into_iter().find(|next| *next as i64 == maxima[0]);
        Ok(Verdict { next: next.unwrap_or(Next::Train), has_slow_steps: maxima[1] != 0 })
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
