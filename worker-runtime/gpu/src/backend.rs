//! The side of the GPU's thread that other threads see.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::worker::Worker;
use crate::{Device, Error, Result, Seat, Task, Team};

/// The back end's surroundings. The GPU's thread calls these.
pub trait Observer: Send + Sync {
    /// Whether all work should be aborted at once.
    fn is_alarmed(&self) -> bool;
    /// The GPU has been waiting for a while. NCCL may never notice a dead peer, so others must.
    fn watch_peers(&self);
    /// The back end has stopped for this reason. Its tasks fail after this.
    fn failed(&self, error: &Error);
}

pub(crate) enum Command {
    Connect(usize, Box<Team<Seat>>),
    Run(Task),
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) commands: VecDeque<Command>,
    /// Set once it has been told to stop: when to abort what is left.
    pub(crate) deadline: Option<Instant>,
    /// How many tasks it has been given, and how many of them the GPU has run. They run in order.
    pub(crate) given: u64,
    pub(crate) run: u64,
}

pub(crate) struct Shared {
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) arrived: Condvar,
    pub(crate) observer: Box<dyn Observer>,
}

/// The thread that runs collectives through NCCL, with the communicators of one epoch.
pub struct Backend {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Backend {
    /// With `finish_early`, a task finishes once it is queued on the GPU. Otherwise, once it has run.
    pub fn start(device: &'static Device, finish_early: bool, observer: Box<dyn Observer>) -> Result<Self> {
        let nccl = crate::nccl::library()?;
        let shared = Arc::new(Shared { inbox: Mutex::default(), arrived: Condvar::new(), observer });
        let theirs = shared.clone();
        let thread = std::thread::Builder::new()
            .name("roundel-gpu".into())
            .spawn(move || Worker::new(device, nccl, theirs, finish_early).run())
            .map_err(|error| Error::Fatal(format!("cannot start a thread: {error}")))?;
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// Sets up a process set's communicators, before its first task.
    pub fn connect(&self, team: usize, seats: Team<Seat>) {
        self.send(Command::Connect(team, Box::new(seats)));
    }

    /// Queues a task behind all earlier ones.
    pub fn run(&self, task: Task) {
        self.send(Command::Run(task));
    }

    fn send(&self, command: Command) {
        let mut inbox = self.shared.inbox.lock();
        inbox.given += u64::from(matches!(command, Command::Run(_)));
        if inbox.deadline.is_none() {
            inbox.commands.push_back(command);
            self.shared.arrived.notify_one();
        } else if let Command::Run(task) = command {
            drop(inbox);
            (task.finish)(Err(Error::Stopped));
        }
    }

    /// Whether the GPU has yet to run some task. One that was aborted or refused counts for ever.
    pub fn is_busy(&self) -> bool {
        let inbox = self.shared.inbox.lock();
        inbox.run < inbox.given
    }

    /// How many tasks it has been given.
    pub fn tasks_given(&self) -> u64 {
        self.shared.inbox.lock().given
    }

    /// Whether the GPU has run the first `count` tasks. It fails if it never will.
    pub fn has_run(&self, count: u64) -> Result<bool> {
        let has_ended = self.has_ended();
        match self.shared.inbox.lock().run >= count {
            false if has_ended => Err(Error::Stopped),
            has_run => Ok(has_run),
        }
    }

    fn has_ended(&self) -> bool {
        self.thread.try_lock().is_some_and(|thread| thread.as_ref().is_none_or(JoinHandle::is_finished))
    }

    /// Takes no more tasks. Those that it has may run for `grace`, and are then aborted.
    pub fn stop(&self, grace: Duration) {
        let deadline = Instant::now() + grace;
        let mut inbox = self.shared.inbox.lock();
        inbox.deadline = Some(inbox.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        self.shared.arrived.notify_one();
    }

    /// Waits until it has stopped. After that it touches no tensor.
    pub fn join(&self) {
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}
