//! A checkpointer from the outside: it resumes, starts, and stops with a last save.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::background::{self, Shared, Thread};
use super::reporter::{Event, Launcher, Reporter};
use super::saver::{Outcome, Saver};
use super::schedule::{Demand, Phase, Signals};
use crate::lease::{LEASE_TIMEOUT, Lease};
use crate::resume::{self, SearchResult};
use crate::{Error, InterruptCheck, LastCommit, PartBuffers, Progress, Result, Serializer, Settings};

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
///
/// Calls block, and call back into the script, so make them without Python's GIL.
pub struct Checkpointer {
    shared: Arc<Shared>,
    interrupt: InterruptCheck,
    /// Set once the state is at least as far as the store, through a checkpoint or another rank.
    caught_up: OnceLock<()>,
    activity: Mutex<Activity>,
}

impl Checkpointer {
    /// `last_commit` must hold the state as the script has built it. That shows which weights are never
    /// finite, which a state that is synced or resumed later cannot.
    pub fn new(
        settings: Settings,
        serializer: Box<dyn Serializer>,
        last_commit: Arc<LastCommit>,
        launcher: Arc<dyn Launcher>,
        interrupt: InterruptCheck,
    ) -> Result<Self> {
        let saver = Saver::new(settings, serializer, last_commit, Reporter::new(launcher.clone()))?;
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

    /// Fails if background saving has ended for good, so that the script does not train on unsaved.
    pub fn check_health(&self) -> Result<()> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// What this rank asks of the next commit. The ranks must agree on the greatest demand, and meet it.
    pub fn demand(&self) -> Demand {
        self.shared.signals.demand()
    }

    /// Makes a save due now, whatever the interval. Any thread may call this, and it does not wait.
    pub fn save_next_commit(&self) {
        self.shared.signals.request_save();
    }

    /// The step of the last commit that went to the store uncompared, if the ranks have agreed on none since.
    pub fn uncompared_step(&self) -> Option<u64> {
        self.shared.signals.uncompared_step()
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
        let Saver { settings, store, serializer, reporter, .. } = &self.shared.saver;
        let (lease, saved_step) = (self.lease(launch_id), self.launcher().saved_step());
        *self.activity.lock() = Activity::Resuming(lease.clone());
        let mut import = serializer.begin_import();
        let SearchResult { header, damage } = self.wait_for_start(&lease, saved_step, &mut *import)?;
        reporter.lock().resumed(header.as_ref().map(|header| header.step), &damage);
        let Some(header) = header else {
            tracing::warn!("checkpoints go to {}", settings.run_folder());
            if let Some(description) = resume::describe_earlier_run(store, settings) {
                reporter.lock().earlier_run(&description);
            }
            self.caught_up.get_or_init(|| ());
            return Ok(None);
        };
        let progress = Progress {
            step: header.step,
            training_time: Duration::from_millis(header.training_milliseconds),
        };
        import.finish()?;
        commit(progress)?;
        if settings.job_uid.is_some() && settings.resume_from.is_none() && saved_step.is_none() {
            // An earlier job has saved this named run, and the operator must not let it start from the top either.
            reporter.lock().saved(header.step);
        }
        tracing::warn!("resumed from the checkpoint of step {}", header.step);
        self.caught_up.get_or_init(|| ());
        Ok(Some(header.ranks))
    }

    /// Training without the store, or from less than was saved, would lose work. So this waits.
    fn wait_for_start(
        &self,
        lease: &Lease,
        saved_step: Option<u64>,
        buffers: &mut dyn PartBuffers,
    ) -> Result<SearchResult> {
        let Saver { settings, store, reporter, .. } = &self.shared.saver;
        let mut try_to_start = || {
            // This comes first, so that no folder is made in the place of one that has been moved away.
            resume::require_all_saved(store, settings, saved_step)?;
            lease.acquire(LEASE_TIMEOUT, self.interrupt)?;
            store.check_access(&settings.run)?;
            resume::find_start(store, settings, saved_step, buffers)
        };
        loop {
            let problem = match try_to_start() {
                Err(Error::Unavailable(cause)) => {
                    format!("Waiting to start, because {} cannot be used: {cause}", settings.location)
                }
                Err(Error::LostWork(cause)) => format!("Waiting to resume, because {cause}"),
                // The job that this one replaces may still be saving.
                Err(error @ Error::RunInUse(_)) if settings.job_uid.is_some() => {
                    format!("Waiting to start. {error}")
                }
                outcome => return outcome,
            };
            reporter.lock().problem(problem);
            self.interrupt.sleep(settings.store_retry_interval)?;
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
            let threads = [
                Thread::spawn("roundel-save", &self.shared, &lease, background::save_when_due)?,
                Thread::spawn("roundel-lease", &self.shared, &lease, background::renew_lease)?,
            ];
            *activity = Activity::Saving { lease, threads };
            self.launcher().report(Event::Started);
        }
        Ok(())
    }

    /// Saves the last commit on the caller's thread, ends the background threads, and gives the lease up.
    pub fn stop(&self, last_save: LastSave) -> Result<()> {
        let signals = &self.shared.signals;
        let activity = std::mem::take(&mut *self.activity.lock());
        signals.set_phase(Phase::LastSave);
        let saved = match &activity {
            Activity::Saving { lease, .. } => self.save_last_commit(lease, last_save),
            Activity::Idle | Activity::Resuming(_) => Ok(()),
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

    fn launcher(&self) -> Arc<dyn Launcher> {
        self.shared.saver.reporter.lock().launcher.clone()
    }

    fn lease(&self, launch_id: u64) -> Lease {
        let Saver { settings, store, .. } = &self.shared.saver;
        let holder = settings.job_uid.clone().unwrap_or_else(|| launch_id.to_string());
        Lease { store: store.clone(), run: settings.run.clone(), holder }
    }
}
