//! A state's last commit, as the script's thread and the checkpoint thread share it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::{InterruptCheck, Result};

/// The work that led to a state. It is rolled back, synced and checkpointed with that state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many training steps were taken.
    pub step: u64,
    /// How long those steps took.
    pub training_time: Duration,
}

/// Whether the other ranks hold the same weights as a commit does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Assurance {
    /// The ranks have been found to differ, and this one may be wrong. Such a commit is never stored.
    InDoubt,
    /// The ranks have not compared them.
    #[default]
    Uncompared,
    /// The ranks have compared them, or have nothing to compare.
    Agreed,
}

/// A commit that was completed.
#[derive(Clone, Copy)]
pub(crate) struct Commit {
    /// Counts the state's commits from 1. Two commits may have the same step.
    pub(crate) number: u64,
    pub(crate) progress: Progress,
    pub(crate) assurance: Assurance,
}

/// Decides which commits become checkpoints. Its methods run under the commit's lock.
pub(crate) trait Watcher: Send + Sync {
    fn committed(&self, commit: Commit);

    /// Whether `commit` may be stored now. If so, it is taken to be on its way.
    fn admits(&self, commit: Commit) -> bool;
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Integrity {
    #[default]
    Whole,
    /// The saved copy is part old and part new, so it must never become a checkpoint.
    Torn,
}

#[derive(Default)]
pub(crate) struct Record {
    latest: Cell<Option<Commit>>,
    integrity: Cell<Integrity>,
    /// How many calls of `replace` are under way, one within the other.
    depth: Cell<u32>,
    watcher: RefCell<Option<Arc<dyn Watcher>>>,
}

impl Record {
    fn untorn_commit(&self) -> Option<Commit> {
        self.latest.get().filter(|_| self.integrity.get() == Integrity::Whole)
    }

    /// The commit to store: that of the saved copy, unless it is torn or in doubt, or the watcher waits
    /// for a compared one. Call this once for each attempt to save.
    pub(crate) fn whole_commit(&self) -> Option<Commit> {
        let commit = self.untorn_commit().filter(|commit| commit.assurance != Assurance::InDoubt)?;
        self.watcher.borrow().as_ref().is_none_or(|watcher| watcher.admits(commit)).then_some(commit)
    }

    pub(crate) fn set_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.watcher.replace(Some(watcher));
    }
}

/// What is known of the copy of itself that a state keeps in memory, and the lock on that copy.
///
/// The script's code runs under this lock, so never wait for it while holding Python's GIL.
pub struct LastCommit {
    record: ReentrantMutex<Record>,
    interrupt: InterruptCheck,
}

impl LastCommit {
    /// For a state that has not committed yet.
    pub fn new(interrupt: InterruptCheck) -> Self {
        Self { record: ReentrantMutex::default(), interrupt }
    }

    pub(crate) fn lock(&self) -> Result<ReentrantMutexGuard<'_, Record>> {
        self.interrupt.wait_for(|limit| self.record.try_lock_for(limit))
    }

    /// The progress at the last commit that was completed, if one was.
    pub fn progress(&self) -> Result<Option<Progress>> {
        Ok(self.lock()?.latest.get().map(|commit| commit.progress))
    }

    /// What is known of the last commit's weights, unless it is torn.
    pub fn assurance(&self) -> Result<Option<Assurance>> {
        Ok(self.lock()?.untorn_commit().map(|commit| commit.assurance))
    }

    /// Says that the ranks differ now. Unless they agreed at the last commit, they may have differed then.
    pub fn cast_doubt(&self) -> Result<()> {
        let record = self.lock()?;
        if let Some(commit) = record.latest.get().filter(|commit| commit.assurance != Assurance::Agreed) {
            record.latest.set(Some(Commit { assurance: Assurance::InDoubt, ..commit }));
        }
        Ok(())
    }

    /// Calls `save`, which replaces the saved copy. If it fails, the commit is torn until the next one.
    ///
    /// A subclass saves around its parent's save, so calls may nest. Only the outermost completes the commit.
    pub fn replace<E: From<crate::Error>>(
        &self,
        progress: Progress,
        assurance: Assurance,
        save: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let record = self.lock()?;
        let depth = record.depth.get();
        record.integrity.set(Integrity::Torn);
        record.depth.set(depth + 1);
        let saved = save();
        record.depth.set(depth);
        saved?;
        if depth == 0 {
            let number = record.latest.get().map_or(1, |commit| commit.number + 1);
            let commit = Commit { number, progress, assurance };
            record.latest.set(Some(commit));
            record.integrity.set(Integrity::Whole);
            if let Some(watcher) = &*record.watcher.borrow() {
                watcher.committed(commit);
            }
        }
        Ok(())
    }

    /// Whether the caller is within a call of [`replace`](Self::replace).
    pub fn is_being_replaced(&self) -> Result<bool> {
        Ok(self.lock()?.depth.get() > 0)
    }

    /// Calls `change`, which replaces only a part of the saved copy. The commit is torn until the next one.
    pub fn tear<E: From<crate::Error>>(
        &self,
        change: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let record = self.lock()?;
        let changed = change();
        record.integrity.set(Integrity::Torn);
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn at(step: u64) -> Progress {
        Progress { step, ..Progress::default() }
    }

    fn whole_step(last: &LastCommit) -> Option<u64> {
        last.lock().unwrap().whole_commit().map(|commit| commit.progress.step)
    }

    #[test]
    fn a_save_that_fails_after_its_parents_save_leaves_the_commit_torn() {
        let last = LastCommit::new(InterruptCheck::default());
        let parent_save = |step| last.replace(at(step), Assurance::Agreed, || Ok::<_, Error>(()));
        last.replace(at(1), Assurance::Agreed, || parent_save(1)).unwrap();
        assert_eq!(whole_step(&last), Some(1));

        last.replace(at(2), Assurance::Agreed, || parent_save(2).and(Err(Error::Interrupted))).unwrap_err();
        assert_eq!((whole_step(&last), last.progress().unwrap()), (None, Some(at(1))));

        parent_save(3).unwrap();
        assert_eq!(whole_step(&last), Some(3));
        last.tear(|| Ok::<_, Error>(())).unwrap();
        assert_eq!(whole_step(&last), None);
    }

    #[test]
    fn doubt_keeps_a_commit_from_the_store_unless_the_ranks_agreed_on_it() {
        let last = LastCommit::new(InterruptCheck::default());
        for (assurance, stored) in [(Assurance::Uncompared, None), (Assurance::Agreed, Some(1))] {
            last.replace(at(1), assurance, || Ok::<_, Error>(())).unwrap();
            assert_eq!(whole_step(&last), Some(1));
            last.cast_doubt().unwrap();
            assert_eq!(whole_step(&last), stored);
        }
    }
}
