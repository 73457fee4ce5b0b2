//! What a process has once, whichever membership it is in.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use roundel_checkpoint::{
    Assurance, Checkpointer, Demand, Holding, InterruptCheck, LastCommit, LaunchContext, Progress,
};
use roundel_checkpoint::{Ranks, Settings, SettingsError};
use roundel_config::Environment;
use roundel_engine::SetId;
use roundel_membership::{ProcessEvent, Throughput};

use crate::config::Config;
use crate::launcher::{self, Group, OpenStore};
use crate::membership_view::SyncStatus;
use crate::replica_checker::{Occasion, ReplicaChecker};
use crate::step_counter::StepCounter;
use crate::{Error, Result, Session, State};

/// What training should do next. All ranks of an elastic job get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Train on.
    Continue,
    /// Return to the elastic loop, which enters the next membership.
    Reconfigure,
    /// Return to the elastic loop, which saves and exits. The job has a fixed size or a sharded state, and
    /// is being stopped.
    Exit,
}

/// Why a process leaves its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    /// It has run out of memory, which says nothing against its node.
    OutOfMemory,
    /// Anything else, success included.
    Other,
}

type SessionCallback = Box<dyn Fn(&Arc<Session>) -> Result<()> + Send + Sync>;

/// A process's part in its job. It outlives `shutdown`, because a run's steps and checkpoints do.
///
/// None of its own locks is held during a callback. Calls that wait for other ranks, or that call back,
/// must be made without Python's GIL.
pub struct Runtime {
    launch: LaunchContext,
    /// Holds the run's lease, unless the job has a UID. Every rank takes that of rank 0 at a sync.
    launch_id: AtomicU64,
    pub(crate) interrupt: InterruptCheck,
    on_session: SessionCallback,
    session: Mutex<Option<Arc<Session>>>,
    pub(crate) steps: Mutex<StepCounter>,
    /// A run has one state, so a process has at most one checkpointer.
    pub(crate) checkpointer: OnceLock<Checkpointer>,
    pub(crate) replicas: ReplicaChecker,
    /// The ranks have just made a commit without a comparison, so a request to stop waits for the next.
    defers_exit: AtomicBool,
}

impl Runtime {
    /// `on_session` is given each session as it begins, before any callback of a state runs in it.
    pub fn new(
        launch: LaunchContext,
        interrupt: InterruptCheck,
        on_session: impl Fn(&Arc<Session>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            launch_id: AtomicU64::new(launch.id),
            launch,
            interrupt,
            on_session: Box::new(on_session),
            session: Mutex::default(),
            steps: Mutex::default(),
            checkpointer: OnceLock::new(),
            replicas: ReplicaChecker::default(),
            defers_exit: AtomicBool::new(false),
        }
    }

    /// What the process was started with.
    pub fn launch(&self) -> &LaunchContext {
        &self.launch
    }

    /// Joins the job, and waits for its other ranks unless it is under way. `frameworks` has the name
    /// and the version of each that the script has loaded.
    ///
    /// Gives the launcher's number for each rank, or an empty list if those are the ranks' own.
    pub fn init(
        &self,
        group: Group,
        frameworks: Vec<(String, String)>,
        open_store: OpenStore<'_>,
    ) -> Result<Vec<usize>> {
        let environment = Environment::of_process();
        let config = Config::load(&environment, frameworks).map_err(roundel_engine::Error::from)?;
        let (source, launcher_ranks) = launcher::find_ranks(group, &environment, open_store, self.interrupt)?;
        self.enter(Session::start(source, config, self.interrupt)?)?;
        Ok(launcher_ranks)
    }

    /// Leaves the job. Collectives that are pending on any rank fail.
    pub fn shut_down(&self, cause: ExitCause) -> Result<()> {
        self.report_last_steps();
        let Some(session) = self.session.lock().take() else { return Ok(()) };
        if cause == ExitCause::OutOfMemory {
            session.agent().send(&ProcessEvent::OutOfMemory);
        }
        Ok(session.shut_down()?)
    }

    /// The session of the current membership.
    pub fn session(&self) -> Result<Arc<Session>> {
        self.session.lock().clone().ok_or(Error::NotInitialized)
    }

    /// The settings of checkpoints, if any are asked for.
    pub fn checkpoint_settings(&self) -> std::result::Result<Option<Settings>, SettingsError> {
        Settings::parse(&self.launch, &Environment::of_process())
    }

    /// For a process that has come to join, and calls a collective before it has entered an elastic loop.
    /// Waits for its first membership, and gives `None` if the job no longer wants it.
    pub fn wait_for_admission(&self) -> Result<Option<Arc<Session>>> {
        self.enter_next_membership(SyncStatus::Unsynced)
    }

    pub(crate) fn enter_next_membership(&self, status: SyncStatus) -> Result<Option<Arc<Session>>> {
        let Some(next) = self.session()?.successor(status, self.progress().step)? else { return Ok(None) };
        self.enter(next)?;
        self.session().map(Some)
    }

    fn enter(&self, session: Session) -> Result<()> {
        let session = Arc::new(session);
        self.steps.lock().enter(session.membership_id());
        let previous = self.session.lock().replace(session.clone());
        // Its engine may hold tensors of the script's, which must not be freed under a lock.
        drop(previous);
        (self.on_session)(&session)
    }

    pub(crate) fn launch_id(&self) -> u64 {
        self.launch_id.load(Ordering::Relaxed)
    }

    pub(crate) fn adopt_launch_id(&self, id: u64) {
        self.launch_id.store(id, Ordering::Relaxed);
    }

    /// The work that has led to the live state.
    pub fn progress(&self) -> Progress {
        self.steps.lock().progress()
    }

    /// Counts an update of the weights. `optimizer` tells its optimizer from the script's others.
    pub fn count_update(&self, optimizer: usize) {
        let report = self.steps.lock().count_update(optimizer, Instant::now());
        self.report_throughput(report);
    }

    pub(crate) fn report_last_steps(&self) {
        let report = self.steps.lock().take_report();
        self.report_throughput(report);
    }

    fn report_throughput(&self, report: Option<Throughput>) {
        if let Some(throughput) = report
            && let Ok(session) = self.session()
            && session.topology().rank == 0
        {
            session.agent().send(&ProcessEvent::Throughput(throughput));
        }
    }

    /// A collective. Saves `state` once all ranks have come to this point.
    pub fn commit(&self, state: &dyn State) -> Result<()> {
        if let Some(checkpointer) = self.checkpointer.get() {
            checkpointer.check_health()?;
        }
        let report = self.steps.lock().count_commit(Instant::now());
        self.report_throughput(report);
        self.commit_with_all_ranks(state, Occasion::Training)?;
        self.replicas.require_reliable()
    }

    /// A rank whose GPU collective was aborted passes wrong values on, and can join no collective after
    /// that. So once all ranks have joined this one, the state is valid and may replace the last commit.
    pub(crate) fn commit_with_all_ranks(&self, state: &dyn State, occasion: Occasion) -> Result<()> {
        state.share_local_work()?;
        let session = self.session()?;
        session.synchronize()?;
        let demand = self.agree_on_demand(&session, state, occasion)?;
        if demand == Demand::Nothing {
            self.replicas.skip(state);
        } else {
            self.compare_replicas(state, occasion)?;
        }
        self.commit_locally(state)?;
        self.replicas.count_commit(state);
        let is_uncompared = demand == Demand::Nothing && self.assurance(state) != Assurance::Agreed;
        self.defers_exit.store(is_uncompared, Ordering::Relaxed);
        if let Some(checkpointer) = self.checkpointer_of_shards(state) {
            // At the end and at a stop, the elastic loop saves.
            let goes_on = occasion != Occasion::End && !session.agent().is_stop_requested();
            checkpointer.save_shards_if(
                &*session,
                demand == Demand::Checkpoint && goes_on,
                self.progress().step,
            )?;
        }
        Ok(())
    }

    /// A collective. Gives the most that any rank asks of this commit, so that no rank goes by its own clock.
    fn agree_on_demand(&self, session: &Session, state: &dyn State, occasion: Occasion) -> Result<Demand> {
        if !session.is_admitted() {
            return Ok(Demand::Nothing);
        }
        let wants_comparison = occasion == Occasion::End
            || session.agent().is_stop_requested()
            || (session.topology().rank == 0 && self.replicas.is_due(state, Instant::now()));
        let own = self
            .checkpointer_of(state)
            .map_or(Demand::Nothing, Checkpointer::demand)
            .max(if wants_comparison { Demand::Comparison } else { Demand::Nothing });
        let agreed = session.allreduce_max(SetId::GLOBAL, "elastic.commit", &[own as i64])?[0];
        let demands = [Demand::Checkpoint, Demand::Comparison];
        Ok(demands.into_iter().find(|demand| *demand as i64 == agreed).unwrap_or_default())
    }

    pub(crate) fn checkpointer_of(&self, state: &dyn State) -> Option<&Checkpointer> {
        self.checkpointer.get().filter(|checkpointer| checkpointer.saves(state.last_commit()))
    }

    pub(crate) fn checkpointer_of_shards(&self, state: &dyn State) -> Option<&Checkpointer> {
        self.checkpointer_of(state).filter(|checkpointer| checkpointer.holding() == Holding::Sharded)
    }

    /// A collective, if an elastic loop has synced `state` and it has replicas. Heals the ranks that have
    /// parted, or fails.
    pub(crate) fn compare_replicas(&self, state: &dyn State, occasion: Occasion) -> Result<()> {
        let (session, checkpointer) = (self.session()?, self.checkpointer_of(state));
        self.replicas.compare(&session, state, checkpointer, self.progress().step, occasion)
    }

    /// What is known of the live state's replicas.
    pub(crate) fn assurance(&self, state: &dyn State) -> Assurance {
        self.replicas.assurance(state.last_commit(), self.progress().step)
    }

    pub(crate) fn commit_locally(&self, state: &dyn State) -> Result<()> {
        // A collective that fails after it was handed back must not spoil the last good commit.
        self.session()?.synchronize()?;
        self.replace_commit(state.last_commit(), || state.save())
    }

    /// Calls `save`, and records the present progress as that of the new commit. It asks nothing of other
    /// ranks, so it also serves a script that saves its state by itself.
    pub fn replace_commit(&self, last_commit: &LastCommit, save: impl Fn() -> Result<()>) -> Result<()> {
        let progress = self.progress();
        let assurance = self.replicas.assurance(last_commit, progress.step);
        let replaced = last_commit.replace(progress, assurance, &save);
        // Ctrl-C has torn the only copy that the last checkpoint can be made from. Saving only reads the
        // live state, so it can begin again. A second Ctrl-C gives that up too.
        if matches!(replaced, Err(Error::CallbackInterrupted(_))) && !last_commit.is_being_replaced()? {
            last_commit.replace(progress, assurance, &save)?;
        }
        replaced
    }

    /// A collective. Finds out whether any rank has heard of a new membership, or has been told to stop.
    pub fn check_membership(&self, state: &dyn State) -> Result<Decision> {
        let session = self.session()?;
        session.synchronize()?;
        let mut must_leave = session.agent().is_stop_requested();
        // Shards are of use only if all ranks save the same commit, so they must agree on a stop too.
        let is_sharded = self.checkpointer_of_shards(state).is_some();
        if !session.is_elastic() && !is_sharded {
            let defers_exit = self.defers_exit.swap(false, Ordering::Relaxed);
            return Ok(if must_leave && !defers_exit { Decision::Exit } else { Decision::Continue });
        }
        let mut must_compare = false;
        if session.is_admitted() {
            let own = [must_leave || session.is_outdated(), self.assurance(state) != Assurance::Agreed]
                .map(i64::from);
            let agreed = session.allreduce_max(SetId::GLOBAL, "elastic.check", &own)?;
            must_leave = agreed[0] != 0;
            must_compare = agreed[1] != 0;
        }
        if !must_leave {
            return Ok(Decision::Continue);
        }
        state.share_local_work()?;
        // Ranks that are about to leave still count towards a majority, and the state may be saved next.
        if must_compare {
            self.compare_replicas(state, Occasion::Training)?;
        }
        Ok(if is_sharded { Decision::Exit } else { Decision::Reconfigure })
    }
}

impl Ranks for Session {
    type Error = Error;

    fn rank(&self) -> u64 {
        self.topology().rank as u64
    }

    fn max<const N: usize>(&self, name: &str, numbers: [i64; N]) -> Result<[i64; N]> {
        let agreed = self.allreduce_max(SetId::GLOBAL, name, &numbers)?;
        Ok(std::array::from_fn(|index| agreed[index]))
    }
}
