//! What the NCCL thread shares with its watchdog and with the threads that give it work.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::communicators::CommSet;
use crate::error::Error;
use crate::nccl::CommInit;
use crate::task::{Completion, Finished, Task};

/// How the NCCL thread and its watchdog reach the engine.
pub trait Observer: Send + Sync {
    /// Whether all work should be aborted at once.
    fn is_aborted(&self) -> bool;
    /// The GPU has been waiting for a while. NCCL may never notice a dead peer, so others must.
    fn watch_peers(&self);
    /// The NCCL thread has stopped for this reason. It aborts nothing before this returns.
    fn failed(&self, error: &Error);
}

/// How the NCCL thread works.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether a task finishes once it is queued on the GPU, and not once it has run.
    pub finish_early: bool,
    /// How long an abort may take, from the moment that it is due. It bounds a clean close too.
    pub abort_timeout: Duration,
}

pub(crate) enum Command {
    Connect(usize, Box<CommSet<CommInit>>),
    Run(Task),
    Release(usize),
}

#[derive(Default)]
pub(crate) struct MailboxState {
    pub(crate) commands: VecDeque<Command>,
    /// One for each task that has not finished, in order. They are here so that the watchdog can
    /// fail them while the NCCL thread is stuck.
    pub(crate) completions: VecDeque<Completion>,
    /// Set once the thread has been told to stop: when to abort what is left.
    pub(crate) deadline: Option<Instant>,
    /// How many tasks the thread has been given, and how many of them the GPU has run. They run in order.
    pub(crate) submitted: u64,
    pub(crate) completed: u64,
    /// Set once the thread has ended or been given up: the error of any task that has not run.
    pub(crate) end: Option<Error>,
}

impl MailboxState {
    pub(crate) fn is_busy(&self) -> bool {
        self.completed < self.submitted
    }
}

pub(crate) struct Mailbox {
    pub(crate) state: Mutex<MailboxState>,
    /// Notified of a new command or deadline, and by a thread that waits for the GPU.
    pub(crate) arrived: Condvar,
    /// Notified when `end` is set.
    pub(crate) ended: Condvar,
    pub(crate) observer: Box<dyn Observer>,
    pub(crate) options: Options,
}

impl Mailbox {
    pub(crate) fn new(options: Options, observer: Box<dyn Observer>) -> Self {
        Self { state: Mutex::default(), arrived: Condvar::new(), ended: Condvar::new(), observer, options }
    }

    /// Has what is left aborted after `grace`, unless an earlier deadline stands.
    pub(crate) fn stop(&self, grace: Duration) {
        let deadline = Instant::now() + grace;
        let mut state = self.state.lock();
        state.deadline = Some(state.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        self.arrived.notify_one();
    }

    /// Finishes the oldest task that has not finished.
    pub(crate) fn finish(&self, finished: Finished) {
        let completion = self.state.lock().completions.pop_front();
        if let Some(complete) = completion {
            complete(Ok(finished));
        }
    }

    /// Fails every task that has not finished, and releases all who wait for the thread.
    pub(crate) fn end(&self, error: &Error) {
        let completions = std::mem::take(&mut self.state.lock().completions);
        for complete in completions {
            complete(Err(error.clone()));
        }
        self.state.lock().end.get_or_insert_with(|| error.clone());
        self.ended.notify_all();
    }
}
