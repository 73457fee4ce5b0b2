//! A checkpointer from the outside: it resumes, starts, and stops with a last save.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::background::{self, Shared, Thread};
use super::reporter::{Event, Launcher, Reporter};
use super::saver::{Outcome, Saver};
use super::signals::{Demand, Phase, Signals};
use crate::lease::{LEASE_TIMEOUT, Lease};
use crate::{
    Error, Holding, Import, InterruptCheck, LastCommit, Progress, Result, SearchResult, Serializer, Settings,
    resume,
};

/// What the last save does if the store is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastSave {
    /// It waits for as long as that takes.
    UntilStored,
    /// It gives the state up, because the user has pressed Ctrl-C.
    TryOnce,
}

#[derive(Default)]
enum Activity {
    #[default]
    Idle,
    /// It has begun to resume, so it may hold the lease.
    Resuming(Lease),
    Saving {
        lease: Lease,
        threads: [Thread; 2],
    },
}

/// Keeps one state's commits in a store. Every rank has one, and that of the current rank 0 does the work.
/// If the state is sharded, the others save and load their own shards.
///
/// Calls block, and call back into the script, so make them without Python's GIL.
pub struct Checkpointer {
    pub(super) shared: Arc<Shared>,
    pub(super) interrupt: InterruptCheck,
    /// Set once the state is at least as far as the store, through a checkpoint or another rank.
    pub(super) caught_up: OnceLock<()>,
    activity: Mutex<Activity>,
}

impl Checkpointer {
    /// `last_commit` must hold the state as the script has built it. That shows which weights are never
    /// finite, which a state that is synced or resumed later cannot.
    pub fn new(
        settings: Settings,
        serializer: Box<dyn Serializer>,
        holding: Holding,
        last_commit: Arc<LastCommit>,
        launcher: Arc<dyn Launcher>,
        interrupt: InterruptCheck,
    ) -> Result<Self> {
        let saver = Saver::new(settings, serializer, holding, last_commit, Reporter::new(launcher.clone()))?;
        let signals = Arc::new(Signals::default());
        saver.last_commit.lock()?.set_watcher(signals.clone());
        let checkpointer = Self {
            shared: Arc::new(Shared { saver, signals, failure: OnceLock::new() }),
            interrupt,
            caught_up: OnceLock::new(),
            activity: Mutex::default(),
        };
        checkpointer.attach(launcher);
        Ok(checkpointer)
    }

    /// Reports to `launcher`, and takes its role from there. A process that leaves its job and joins
    /// again has a new connection.
    pub fn attach(&self, launcher: Arc<dyn Launcher>) {
        let signals = self.shared.signals.clone();
        launcher.watch_role(Box::new(move |role| signals.set_role(role)));
        self.shared.saver.reporter.lock().launcher = launcher;
    }

    /// Whether this is the checkpointer of the state that `last_commit` belongs to.
    pub fn saves(&self, last_commit: &Arc<LastCommit>) -> bool {
        Arc::ptr_eq(&self.shared.saver.last_commit, last_commit)
    }

    /// How the ranks held the state when this was made.
    pub fn holding(&self) -> Holding {
        self.shared.saver.holding
    }

    /// Fails if background saving has ended for good, so that the script does not train on unsaved.
    pub fn check_health(&self) -> Result<()> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// What this rank asks of the next commit. The ranks must agree on the greatest demand, and meet it.
    pub fn demand(&self) -> Demand {
        self.shared.signals.demand()
    }

    /// Asks for a checkpoint of `step` or a later one, whatever the interval. Any thread may call this, and
    /// it does not wait.
    pub fn request_save(&self, step: u64) {
        self.shared.signals.request_save(step);
    }

    /// The step of the last commit that went to the store uncompared, if the ranks have agreed on none since.
    pub fn uncompared_step(&self) -> Option<u64> {
        self.shared.signals.uncompared_step()
    }

    /// The step of the run's latest checkpoint. While the store is down, it is what the launcher knows.
    pub fn stored_step(&self) -> Option<u64> {
        let Saver { settings, store, .. } = &self.shared.saver;
        let listed = store.list(&settings.run).ok().and_then(|entries| Some(entries.first()?.step));
        listed.max(self.launcher().saved_step())
    }

    /// For rank 0: loads the state from the run's latest valid checkpoint, and has `commit` keep it.
    /// Gives the number of ranks that saved it, or `None` if there is none or the state has caught up already.
    pub fn resume<E: From<Error>>(
        &self,
        launch_id: u64,
        commit: impl FnOnce(Progress) -> std::result::Result<(), E>,
    ) -> std::result::Result<Option<u64>, E> {
        if self.caught_up.get().is_some() {
            return Ok(None);
        }
        let Saver { settings, store, serializer, .. } = &self.shared.saver;
        let (mut import, saved_step) = (serializer.begin_import(), self.launcher().saved_step());
        let read = || resume::find_start(store, settings, saved_step, u64::MAX, &mut *import);
        let found = self.wait_for_folder(launch_id, read)?;
        self.start_from(found, import, commit)
    }

    /// Loads what `import` has read, if anything, and says where the run starts.
    pub(super) fn start_from<E: From<Error>>(
        &self,
        SearchResult { header, damage }: SearchResult,
        import: Box<dyn Import + '_>,
        commit: impl FnOnce(Progress) -> std::result::Result<(), E>,
    ) -> std::result::Result<Option<u64>, E> {
        let Saver { settings, store, reporter, .. } = &self.shared.saver;
        let saved_step = self.launcher().saved_step();
        reporter.lock().resumed(header.as_ref().map(|header| header.step), &damage);
        let Some(header) = header else {
            tracing::warn!("checkpoints go to {}", settings.run_folder());
            if let Some(description) = resume::describe_earlier_run(store, settings) {
                reporter.lock().earlier_run(&description);
            }
            self.caught_up.get_or_init(|| ());
            return Ok(None);
        };
        import.finish()?;
        commit(header.progress())?;
        if settings.job_uid.is_some() && settings.resume_from.is_none() && saved_step.is_none() {
            // An earlier job has saved this named run, and the operator must not let it start from the top either.
            reporter.lock().saved(header.step);
        }
        tracing::warn!("resumed from the checkpoint of step {}", header.step);
        self.caught_up.get_or_init(|| ());
        Ok(Some(header.ranks))
    }

    /// Takes the run's lease, and calls `read`. Training without the store, or from less than was saved,
    /// would lose work. So this waits.
    pub(super) fn wait_for_folder<T>(
        &self,
        launch_id: u64,
        mut read: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let Saver { settings, store, reporter, .. } = &self.shared.saver;
        let (lease, saved_step) = (self.lease(launch_id), self.launcher().saved_step());
        *self.activity.lock() = Activity::Resuming(lease.clone());
        let mut try_to_start = || {
            // This comes first, so that no folder is made in the place of one that has been moved away.
            resume::require_all_saved(store, settings, saved_step)?;
            lease.acquire(LEASE_TIMEOUT, self.interrupt)?;
            store.check_access(&settings.run)?;
            read()
        };
        loop {
            let problem = match try_to_start() {
                Ok(found) => return Ok(found),
                Err(error) => self.reason_to_wait(error)?,
            };
            reporter.lock().problem(problem);
            self.interrupt.sleep(settings.store_retry_interval)?;
        }
    }

    /// Gives `error` back unless waiting may mend it.
    pub(super) fn reason_to_wait(&self, error: Error) -> Result<String> {
        let settings = &self.shared.saver.settings;
        match error {
            Error::Unavailable(cause) => {
                Ok(format!("Waiting to start, because {} cannot be used: {cause}", settings.location))
            }
            Error::LostWork(cause) => Ok(format!("Waiting to resume, because {cause}")),
            // The job that this one replaces may still be saving.
            Error::RunInUse(_) if settings.job_uid.is_some() => Ok(format!("Waiting to start. {error}")),
            error => Err(error),
        }
    }

    /// Call this in each membership, once the state is synced and committed. All ranks pass the same `launch_id`.
    pub fn start(&self, launch_id: u64, ranks: usize) -> Result<()> {
        let Shared { saver, signals, .. } = &*self.shared;
        saver.ranks.store(ranks as u64, Ordering::Relaxed);
        self.caught_up.get_or_init(|| ());
        let mut activity = self.activity.lock();
        if !matches!(*activity, Activity::Saving { .. }) {
            let lease = self.lease(launch_id);
            signals.set_phase(Phase::Training);
            let save = match saver.holding {
                Holding::Whole => background::save_when_due,
                Holding::Sharded => background::save_shares_when_ordered,
            };
            let threads = [
                Thread::spawn("roundel-save", &self.shared, &lease, save)?,
                Thread::spawn("roundel-lease", &self.shared, &lease, background::renew_lease)?,
            ];
            *activity = Activity::Saving { lease, threads };
            self.launcher().report(Event::Started(saver.holding));
        }
        Ok(())
    }

    /// Saves the last commit on the caller's thread, ends the background threads, and gives the lease up.
    /// Shards are not saved here, since other ranks may be gone or at another commit.
    pub fn stop(&self, last_save: LastSave) -> Result<()> {
        let signals = &self.shared.signals;
        let activity = std::mem::take(&mut *self.activity.lock());
        signals.set_phase(Phase::LastSave);
        let saved = match &activity {
            Activity::Saving { lease, .. } if self.holding() == Holding::Whole => {
                if last_save == LastSave::TryOnce && signals.is_writer() {
                    tracing::warn!("saving the last commit. Press Ctrl-C again to give it up.");
                }
                self.save_last_commit(lease, last_save)
            }
            _ => Ok(()),
        };
        signals.set_phase(Phase::Stopped);
        let ended = self.release_lease(&activity);
        self.launcher().report(Event::Stopped);
        saved.and(ended)
    }

    fn release_lease(&self, activity: &Activity) -> Result<()> {
        if let Activity::Saving { threads, .. } = activity {
            // A thread that outlived the release would write the lease again.
            for thread in threads {
                thread.join(self.interrupt)?;
            }
        }
        if let Activity::Resuming(lease) | Activity::Saving { lease, .. } = activity
            && self.shared.signals.is_writer()
        {
            lease.release();
        }
        Ok(())
    }

    fn save_last_commit(&self, lease: &Lease, last_save: LastSave) -> Result<()> {
        let Shared { saver, signals, .. } = &*self.shared;
        while signals.is_writer()
            && saver.save(lease, self.interrupt)? == Outcome::StoreUnavailable
            && last_save == LastSave::UntilStored
        {
            self.interrupt.sleep(saver.settings.store_retry_interval)?;
        }
        Ok(())
    }

    pub(super) fn lease_if_saving(&self) -> Option<Lease> {
        match &*self.activity.lock() {
            Activity::Saving { lease, .. } => Some(lease.clone()),
            Activity::Idle | Activity::Resuming(_) => None,
        }
    }

    pub(super) fn launcher(&self) -> Arc<dyn Launcher> {
        self.shared.saver.reporter.lock().launcher.clone()
    }

    fn lease(&self, launch_id: u64) -> Lease {
        let Saver { settings, store, .. } = &self.shared.saver;
        let holder = settings.job_uid.clone().unwrap_or_else(|| launch_id.to_string());
        Lease { store: store.clone(), run: settings.run.clone(), holder }
    }
}
