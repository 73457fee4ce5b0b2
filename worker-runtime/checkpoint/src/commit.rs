//! A state's last commit, as the script's thread and the checkpoint thread share it.

use std::cell::{Cell, RefCell};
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

/// A commit that was completed.
#[derive(Clone, Copy)]
pub(crate) struct Commit {
    /// Counts the state's commits from 1. Two commits may have the same step.
    pub(crate) number: u64,
    pub(crate) progress: Progress,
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
    on_commit: RefCell<Option<Box<dyn Fn() + Send>>>,
}

impl Record {
    /// The commit that the saved copy holds, unless that is torn.
    pub(crate) fn whole_commit(&self) -> Option<Commit> {
        self.latest.get().filter(|_| self.integrity.get() == Integrity::Whole)
    }

    /// Has `notify` called after each commit from now on, under the lock.
    pub(crate) fn on_commit(&self, notify: impl Fn() + Send + 'static) {
        self.on_commit.replace(Some(Box::new(notify)));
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

    /// Calls `save`, which replaces the saved copy. If it fails, the commit is torn until the next one.
    ///
    /// A subclass saves around its parent's save, so calls may nest. Only the outermost completes the commit.
    pub fn replace<E: From<crate::Error>>(
        &self,
        progress: Progress,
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
            record.latest.set(Some(Commit { number, progress }));
            record.integrity.set(Integrity::Whole);
            if let Some(notify) = &*record.on_commit.borrow() {
                notify();
            }
        }
        Ok(())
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
        let parent_save = |step| last.replace(at(step), || Ok::<_, Error>(()));
        last.replace(at(1), || parent_save(1)).unwrap();
        assert_eq!(whole_step(&last), Some(1));

        last.replace(at(2), || parent_save(2).and(Err(Error::Interrupted))).unwrap_err();
        assert_eq!((whole_step(&last), last.progress().unwrap()), (None, Some(at(1))));

        parent_save(3).unwrap();
        assert_eq!(whole_step(&last), Some(3));
        last.tear(|| Ok::<_, Error>(())).unwrap();
        assert_eq!(whole_step(&last), None);
    }
}
