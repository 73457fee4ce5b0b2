//! Turns the last commit into a checkpoint, on whichever thread asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::reporter::Reporter;
use crate::commit::Commit;
use crate::lease::Lease;
use crate::{Contents, Error, Export, Header, Holding, InterruptCheck, LastCommit, Result, SaveId};
use crate::{Serializer, Settings, Store, Writer};

const UNDECLARED_SHARDS: &str =
    "only a TorchState can hold sharded tensors, and it must have some before elastic.run";

/// How an attempt to save has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Saved,
    /// The last commit is torn, or is in the store already.
    NothingToSave,
    /// The store has failed, which has been reported. Another attempt may work.
    StoreUnavailable,
}

/// What a manifest needs of a commit whose share this rank has written.
pub(super) struct WrittenShare {
    commit: Commit,
    state: String,
    started: Instant,
}

pub(super) struct Saver {
    pub(super) settings: Settings,
    /// It is opened once, so that a script which later changes its variables does not move it.
    pub(super) store: Store,
    pub(super) serializer: Box<dyn Serializer>,
    pub(super) holding: Holding,
    pub(super) last_commit: Arc<LastCommit>,
    pub(super) reporter: Mutex<Reporter>,
    /// This process's rank, if the state is sharded.
    pub(super) rank: AtomicU64,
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
        holding: Holding,
        last_commit: Arc<LastCommit>,
        reporter: Reporter,
    ) -> Result<Self> {
        let store = Store::open(&settings.location)?;
        let saver = Self {
            writer: Mutex::new(Writer::new(&store, &settings.run)),
            store,
            settings,
            serializer,
            holding,
            last_commit,
            reporter: Mutex::new(reporter),
            rank: AtomicU64::new(0),
            ranks: AtomicU64::new(0),
            never_finite: Vec::new(),
            saved_commit: AtomicU64::new(0),
        };
        let never_finite = saver.with_unsaved_commit(|_, export| match saver.serialize(export) {
            Err(Error::Callback(error)) => Err(Error::NotSerializable(error)),
            serialized => serialized.and_then(|_| export.non_finite_weights()),
        })?;
        Ok(Self { never_finite: never_finite.unwrap_or_default(), ..saver })
    }

    pub(super) fn save(&self, lease: &Lease, interrupt: InterruptCheck) -> Result<Outcome> {
        let mut writer = self.writer(interrupt)?;
        let started = Instant::now();
        let written = self.with_unsaved_commit(|commit, export| {
            if let Some(weight) = self.spoilt_weight(export)? {
                return Err(Error::NotFinite(weight));
            }
            lease.renew()?;
            let contents = self.serialize(export)?;
            writer.save(self.header(commit), &contents, export).map(|()| commit)
        });
        match written.transpose() {
            Some(saved) => self.conclude(&mut writer, saved, started),
            None => Ok(Outcome::NothingToSave),
        }
    }

    /// Writes this rank's shards of the last commit, and calls `on_export` once later commits leave that alone.
    /// Only rank 0 has the `lease`. Gives `None` if it could not, which it has reported.
    pub(super) fn save_share(
        &self,
        save: SaveId,
        lease: Option<&Lease>,
        interrupt: InterruptCheck,
        on_export: impl FnOnce(),
    ) -> Result<Option<WrittenShare>> {
        let mut writer = self.writer(interrupt)?;
        let (rank, started) = (self.rank.load(Ordering::Relaxed), Instant::now());
        let written = self.with_unsaved_commit(|commit, export| {
            on_export();
            lease.map(Lease::renew).transpose()?;
            let contents = export.serialize()?;
            match self.spoilt_weight(export)? {
                Some(weight) => writer.refuse_share(save, rank, &weight)?,
                None => writer.save_share(save, rank, &contents, export)?,
            }
            Ok(WrittenShare { commit, state: contents.state, started })
        });
        match written {
            Err(Error::Unavailable(cause)) if rank == 0 => self.report_unavailable(&cause),
            // Rank 0 misses the share, and speaks for the job.
            Err(Error::Unavailable(cause)) => tracing::error!("Cannot save this rank's shards: {cause}"),
            written => return written,
        }
        Ok(None)
    }

    /// Whether the store shows that every rank has stored or refused its share.
    pub(super) fn has_all_shares(&self, save: SaveId) -> bool {
        let missing = self.writer.lock().missing_shares(save, self.ranks.load(Ordering::Relaxed));
        missing.is_ok_and(|ranks| ranks.is_empty())
    }

    /// For rank 0: makes a checkpoint of all ranks' shares.
    pub(super) fn publish(
        &self,
        save: SaveId,
        own: &WrittenShare,
        interrupt: InterruptCheck,
    ) -> Result<Outcome> {
        let (mut writer, header) = (self.writer(interrupt)?, self.header(own.commit));
        let saved = writer.publish(save, header.ranks, header, &own.state).map(|()| own.commit);
        self.conclude(&mut writer, saved, own.started)
    }

    /// For rank 0: removes the shares of a save that has failed.
    pub(super) fn give_up(&self, save: SaveId, interrupt: InterruptCheck) -> Result<()> {
        self.writer(interrupt).map(|mut writer| writer.give_up(save))
    }

    fn writer(&self, interrupt: InterruptCheck) -> Result<MutexGuard<'_, Writer>> {
        interrupt.wait_for(|limit| self.writer.try_lock_for(limit))
    }

    /// Reports how a save has ended, and prunes after one that has worked.
    fn conclude(&self, writer: &mut Writer, saved: Result<Commit>, started: Instant) -> Result<Outcome> {
        let commit = match saved {
            Ok(commit) => commit,
            Err(Error::Unavailable(cause)) => {
                self.report_unavailable(&cause);
                return Ok(Outcome::StoreUnavailable);
            }
            Err(error @ Error::NotFinite(_)) => {
                self.reporter.lock().problem(error.to_string());
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        let step = commit.progress.step;
        self.saved_commit.store(commit.number, Ordering::Relaxed);
        self.reporter.lock().saved(step);
        tracing::info!("saved the checkpoint of step {step} in {:.1?}", started.elapsed());
        if let Err(error) = writer.prune(self.settings.keep) {
            tracing::warn!("Cannot remove old checkpoints from {}: {error}", self.settings.run_folder());
        }
        Ok(Outcome::Saved)
    }

    fn report_unavailable(&self, cause: &str) {
        self.reporter
            .lock()
            .problem(format!("Cannot save checkpoints in {}: {cause}", self.settings.location));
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

    fn serialize(&self, export: &mut dyn Export) -> Result<Contents> {
        let contents = export.serialize()?;
        if self.holding == Holding::Whole && contents.tensors.iter().any(|tensor| tensor.shard.is_some()) {
            return Err(Error::Incomplete(UNDECLARED_SHARDS.into()));
        }
        Ok(contents)
    }

    /// The name of a weight that is no longer finite.
    fn spoilt_weight(&self, export: &dyn Export) -> Result<Option<String>> {
        Ok(export.non_finite_weights()?.into_iter().find(|name| !self.never_finite.contains(name)))
    }

    fn header(&self, commit: Commit) -> Header {
        Header {
            step: commit.progress.step,
            training_milliseconds: commit.progress.training_time.as_millis() as u64,
            ranks: self.ranks.load(Ordering::Relaxed),
        }
    }
}
