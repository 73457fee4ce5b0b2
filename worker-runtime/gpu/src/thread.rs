//! The handle through which other threads use the NCCL thread.

use std::sync::Arc;
use std::time::Duration;

use crate::communicators::CommSet;
use crate::cuda::Device;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::mailbox::{Command, Mailbox, Observer, Options};
use crate::nccl::CommInit;
use crate::task::{Completion, Task};
use crate::watchdog;

/// The thread that runs collectives through NCCL, with the communicators of one membership.
pub struct NcclThread {
    mailbox: Arc<Mailbox>,
}

impl NcclThread {
    /// Starts the thread and its watchdog.
    pub fn start(device: &'static Device, options: Options, observer: Box<dyn Observer>) -> Result<Self> {
        let nccl = crate::nccl::library()?;
        let mailbox = Arc::new(Mailbox::new(options, observer));
        let no_thread = |error| Error::Fatal(format!("cannot start a thread: {error}"));
        let watchdog = watchdog::start(device, mailbox.clone()).map_err(no_thread)?;
        let theirs = mailbox.clone();
        let work = move || {
            Executor::new(device, nccl, theirs).run();
            drop(watchdog);
        };
        std::thread::Builder::new().name("roundel-nccl".into()).spawn(work).map_err(no_thread)?;
        Ok(Self { mailbox })
    }

    /// Sets up a process set's communicators, before its first task.
    pub fn connect(&self, set: usize, inits: CommSet<CommInit>) {
        self.send(Command::Connect(set, Box::new(inits)));
    }

    /// Frees a process set's communicators, once all earlier tasks have run.
    pub fn release(&self, set: usize) {
        self.send(Command::Release(set));
    }

    fn send(&self, command: Command) {
        let mut state = self.mailbox.state.lock();
        if state.deadline.is_none() {
            state.commands.push_back(command);
            self.mailbox.arrived.notify_one();
        }
    }

    /// Queues a task behind all earlier ones.
    pub fn run(&self, task: Task, complete: Completion) {
        let mut state = self.mailbox.state.lock();
        state.submitted += 1;
        if state.deadline.is_some() {
            drop(state);
            return complete(Err(Error::Stopped));
        }
        state.commands.push_back(Command::Run(task));
        state.completions.push_back(complete);
        self.mailbox.arrived.notify_one();
    }

    /// Whether the GPU has yet to run some task. One that was aborted or refused counts for ever.
    pub fn is_busy(&self) -> bool {
        self.mailbox.state.lock().is_busy()
    }

    /// How many tasks it has been given.
    pub fn tasks_submitted(&self) -> u64 {
        self.mailbox.state.lock().submitted
    }

    /// Whether the GPU has run the first `count` tasks. It fails if it never will.
    pub fn has_run(&self, count: u64) -> Result<bool> {
        let state = self.mailbox.state.lock();
        if state.completed < count {
            self.mailbox.arrived.notify_one();
        }
        match &state.end {
            Some(error) if state.completed < count => Err(error.clone()),
            _ => Ok(state.completed >= count),
        }
    }

    /// Takes no more tasks. Those that it has may run for `grace`, and are then aborted.
    pub fn stop(&self, grace: Duration) {
        self.mailbox.stop(grace);
    }

    /// Stops it, and waits until it has ended or been given up. In the second case it keeps its
    /// tasks' tensors for good.
    pub fn join(&self) {
        self.mailbox.stop(self.mailbox.options.abort_timeout);
        self.mailbox.ended.wait_while(&mut self.mailbox.state.lock(), |state| state.end.is_none());
    }
}
