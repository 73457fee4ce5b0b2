//! Turns the last commit into a checkpoint, on whichever thread asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::reporter::Reporter;
use crate::commit::Commit;
use crate::lease::Lease;
use crate::{Error, Export, Header, InterruptCheck, LastCommit, Result, Serializer, Settings, Store, Writer};

/// How an attempt to save has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Saved,
    /// The last commit is torn, or is in the store already.
    NothingToSave,
    /// The store has failed, which has been reported. Another attempt may work.
    StoreUnavailable,
}

pub(super) struct Saver {
    pub(super) settings: Settings,
    /// It is opened once, so that a script which later changes its variables does not move it.
    pub(super) store: Store,
    pub(super) serializer: Box<dyn Serializer>,
    pub(super) last_commit: Arc<LastCommit>,
    pub(super) reporter: Mutex<Reporter>,
    /// The size of the membership, for the header.
    pub(super) ranks: AtomicU64,
    /// Weights that were not finite as the script built them, such as masks.
    never_finite: Vec<String>,
    /// The number of the last commit that was saved, or 0.
    saved_commit: AtomicU64,
    /// Held for the whole of a save. A thread whose end was not waited for may still be in one.
    writer: Mutex<Writer>,
}

impl Saver {
    /// Fails unless the last commit can be serialized, so that the script learns of that before it trains.
    pub(super) fn new(
        settings: Settings,
        serializer: Box<dyn Serializer>,
        last_commit: Arc<LastCommit>,
        reporter: Reporter,
    ) -> Result<Self> {
        let store = Store::open(&settings.location)?;
        let saver = Self {
            writer: Mutex::new(Writer::new(&store, &settings.run)),
            store,
            settings,
            serializer,
            last_commit,
            reporter: Mutex::new(reporter),
            ranks: AtomicU64::new(0),
            never_finite: Vec::new(),
            saved_commit: AtomicU64::new(0),
        };
        let never_finite = saver.with_unsaved_commit(|_, export| match export.serialize() {
            Err(Error::Callback(error)) => Err(Error::NotSerializable(error)),
            serialized => serialized.and_then(|_| export.non_finite_weights()),
        })?;
        Ok(Self { never_finite: never_finite.unwrap_or_default(), ..saver })
    }

    pub(super) fn save(&self, lease: &Lease, interrupt: InterruptCheck) -> Result<Outcome> {
        let mut writer = interrupt.wait_for(|limit| self.writer.try_lock_for(limit))?;
        let Settings { location, keep, .. } = &self.settings;
        let started = Instant::now();
        let written = self.with_unsaved_commit(|commit, export| {
            self.require_finite(export)?;
            lease.renew()?;
            let contents = export.serialize()?;
            writer.save(self.header(commit), &contents, export).map(|()| commit)
        });
        let commit = match written {
            Ok(Some(commit)) => commit,
            Ok(None) => return Ok(Outcome::NothingToSave),
            Err(Error::Unavailable(cause)) => {
                self.reporter.lock().problem(format!("Cannot save checkpoints in {location}: {cause}"));
                return Ok(Outcome::StoreUnavailable);
            }
            Err(error) => return Err(error),
        };
        let step = commit.progress.step;
        self.saved_commit.store(commit.number, Ordering::Relaxed);
        self.reporter.lock().saved(step);
        tracing::info!("saved the checkpoint of step {step} in {:.1?}", started.elapsed());
        if let Err(error) = writer.prune(*keep) {
            tracing::warn!("Cannot remove old checkpoints from {}: {error}", self.settings.run_folder());
        }
        Ok(Outcome::Saved)
    }

    /// `read` runs without the commit's lock, so training goes on committing meanwhile.
    fn with_unsaved_commit<T>(
        &self,
        read: impl FnOnce(Commit, &mut dyn Export) -> Result<T>,
    ) -> Result<Option<T>> {
        let record = self.last_commit.lock()?;
        let saved = self.saved_commit.load(Ordering::Relaxed);
        let Some(commit) = record.whole_commit().filter(|commit| commit.number != saved) else {
            return Ok(None);
        };
        let mut export = self.serializer.export()?;
        drop(record);
        let outcome = read(commit, &mut *export);
        drop(export);
        let ended = self.last_commit.lock().and_then(|_record| self.serializer.end_export());
        outcome.and_then(|value| ended.map(|()| Some(value)))
    }

    fn require_finite(&self, export: &dyn Export) -> Result<()> {
        let names = export.non_finite_weights()?;
        let Some(name) = names.into_iter().find(|name| !self.never_finite.contains(name)) else {
            return Ok(());
        };
        let error = Error::NotFinite(name);
        self.reporter.lock().problem(error.to_string());
        Err(error)
    }

    fn header(&self, commit: Commit) -> Header {
        Header {
            step: commit.progress.step,
            training_milliseconds: commit.progress.training_time.as_millis() as u64,
            ranks: self.ranks.load(Ordering::Relaxed),
        }
    }
}
