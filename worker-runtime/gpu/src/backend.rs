//! The side of the GPU's thread that other threads see.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::worker::Worker;
use crate::{Device, Error, Finish, Finished, Result, Seat, Task, Team, watchdog};

/// The back end's surroundings. Its threads call these.
pub trait Observer: Send + Sync {
    /// Whether all work should be aborted at once.
    fn is_alarmed(&self) -> bool;
    /// The GPU has been waiting for a while. NCCL may never notice a dead peer, so others must.
    fn watch_peers(&self);
    /// The back end has stopped for this reason. It aborts nothing before this returns.
    fn failed(&self, error: &Error);
}

/// How the back end works.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether a task finishes once it is queued on the GPU, and not once it has run.
    pub finish_early: bool,
    /// How long an abort may take, from the moment that it is due. It bounds a clean close too.
    pub abort_timeout: Duration,
}

pub(crate) enum Command {
    Connect(usize, Box<Team<Seat>>),
    Run(Task),
    Release(usize),
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) commands: VecDeque<Command>,
    /// Those of the tasks that have not finished, in order. They are here so that the watchdog can
    /// reach them while the GPU's thread is stuck.
    finishes: VecDeque<Finish>,
    /// Set once it has been told to stop: when to abort what is left.
    pub(crate) deadline: Option<Instant>,
    /// How many tasks it has been given, and how many of them the GPU has run. They run in order.
    given: u64,
    pub(crate) run: u64,
    /// Set once it has ended or been given up: the fate of any task that has not run.
    end: Option<Error>,
}

impl Inbox {
    pub(crate) fn is_busy(&self) -> bool {
        self.run < self.given
    }
}

pub(crate) struct Shared {
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) arrived: Condvar,
    ended: Condvar,
    pub(crate) observer: Box<dyn Observer>,
    pub(crate) options: Options,
}

impl Shared {
    pub(crate) fn stop(&self, grace: Duration) {
        let deadline = Instant::now() + grace;
        let mut inbox = self.inbox.lock();
        inbox.deadline = Some(inbox.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        self.arrived.notify_one();
    }

    /// Finishes the oldest task that has not finished.
    pub(crate) fn finish(&self, finished: Finished) {
        let finish = self.inbox.lock().finishes.pop_front();
        if let Some(finish) = finish {
            finish(Ok(finished));
        }
    }

    /// Fails every task that has not finished, and releases all who wait for the back end.
    pub(crate) fn end(&self, error: &Error) {
        let finishes = std::mem::take(&mut self.inbox.lock().finishes);
        for finish in finishes {
            finish(Err(error.clone()));
        }
        self.inbox.lock().end.get_or_insert_with(|| error.clone());
        self.ended.notify_all();
    }
}

/// The thread that runs collectives through NCCL, with the communicators of one epoch.
pub struct Backend {
    shared: Arc<Shared>,
}

impl Backend {
    /// Starts the GPU's thread and its watchdog.
    pub fn start(device: &'static Device, options: Options, observer: Box<dyn Observer>) -> Result<Self> {
        let nccl = crate::nccl::library()?;
        let (arrived, ended) = (Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { inbox: Mutex::default(), arrived, ended, observer, options });
        let no_thread = |error| Error::Fatal(format!("cannot start a thread: {error}"));
        let leash = watchdog::start(device, shared.clone()).map_err(no_thread)?;
        let theirs = shared.clone();
        let work = move || {
            Worker::new(device, nccl, theirs).run();
            drop(leash);
        };
        std::thread::Builder::new().name("roundel-gpu".into()).spawn(work).map_err(no_thread)?;
        Ok(Self { shared })
    }

    /// Sets up a process set's communicators, before its first task.
    pub fn connect(&self, team: usize, seats: Team<Seat>) {
        self.send(Command::Connect(team, Box::new(seats)));
    }

    /// Frees a process set's communicators, once all earlier tasks have run.
    pub fn release(&self, team: usize) {
        self.send(Command::Release(team));
    }

    fn send(&self, command: Command) {
        let mut inbox = self.shared.inbox.lock();
        if inbox.deadline.is_none() {
            inbox.commands.push_back(command);
            self.shared.arrived.notify_one();
        }
    }

    /// Queues a task behind all earlier ones.
    pub fn run(&self, task: Task, finish: Finish) {
        let mut inbox = self.shared.inbox.lock();
        inbox.given += 1;
        if inbox.deadline.is_some() {
            drop(inbox);
            return finish(Err(Error::Stopped));
        }
        inbox.commands.push_back(Command::Run(task));
        inbox.finishes.push_back(finish);
        self.shared.arrived.notify_one();
    }

    /// Whether the GPU has yet to run some task. One that was aborted or refused counts for ever.
    pub fn is_busy(&self) -> bool {
        self.shared.inbox.lock().is_busy()
    }

    /// How many tasks it has been given.
    pub fn tasks_given(&self) -> u64 {
        self.shared.inbox.lock().given
    }

    /// Whether the GPU has run the first `count` tasks. It fails if it never will.
    pub fn has_run(&self, count: u64) -> Result<bool> {
        let inbox = self.shared.inbox.lock();
        match &inbox.end {
            Some(error) if inbox.run < count => Err(error.clone()),
            _ => Ok(inbox.run >= count),
        }
    }

    /// Takes no more tasks. Those that it has may run for `grace`, and are then aborted.
    pub fn stop(&self, grace: Duration) {
        self.shared.stop(grace);
    }

    /// Stops it, and waits until it has ended or been given up. In the second case it keeps its
    /// tasks' tensors for good.
    pub fn join(&self) {
        self.shared.stop(self.shared.options.abort_timeout);
        self.shared.ended.wait_while(&mut self.shared.inbox.lock(), |inbox| inbox.end.is_none());
    }
}
