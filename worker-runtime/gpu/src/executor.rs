//! The loop of the NCCL thread, which launches tasks and retires them when the GPU has run them.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::communicators::{CommSet, Communicators, check_all};
use crate::cuda::{Buffer, Device, Event};
use crate::error::{Error, Result};
use crate::host_wait::MAX_POLL_INTERVAL;
use crate::launch::Launcher;
use crate::mailbox::{Command, Mailbox};
use crate::nccl::{CommInit, Communicator, Library};
use crate::poller::Poller;
use crate::task::{Finished, Task};
use crate::teardown;

/// The next task often comes this soon after the last, so the thread does not sleep before.
const IDLE_SPIN_TIME: Duration = Duration::from_micros(250);

/// NCCL reports its own lack of memory as any other CUDA error. So after any failure of NCCL's, the
/// next communicators get all the room that there is.
static NCCL_HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// A task that the GPU may be working on.
struct InFlight {
    /// Passes when the GPU has run the task. There is none until all of the task is queued.
    done: Option<Arc<Event>>,
    /// Destroying an event can block behind a stuck kernel, so these last as long as the task.
    ready: Vec<Event>,
    buffers: Vec<Buffer>,
    owners: Box<dyn Any + Send>,
}

pub(crate) struct Executor {
    device: &'static Device,
    nccl: &'static Library,
    mailbox: Arc<Mailbox>,
    poller: Poller,
    communicators: Communicators,
    /// The communicators that are being set up. If that fails, they are aborted with the others.
    opening: Vec<Communicator>,
    in_flight: VecDeque<InFlight>,
    /// Whether a CUDA graph has captured a task.
    has_graphs: bool,
}

impl Executor {
    pub(crate) fn new(device: &'static Device, nccl: &'static Library, mailbox: Arc<Mailbox>) -> Self {
        let poller = Poller::new(mailbox.clone());
        Self {
            device,
            nccl,
            mailbox,
            poller,
            communicators: Communicators::new(),
            opening: Vec::new(),
            in_flight: VecDeque::new(),
            has_graphs: false,
        }
    }

    pub(crate) fn run(mut self) {
        // NCCL takes its device from the thread's current context.
        let device = self.device;
        let end = device.as_current(|| {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.work())).unwrap_or_else(|_| {
                Err(Error::Fatal("the NCCL thread panicked, which is a bug in Roundel".into()))
            });
            outcome.map_or_else(|error| self.abort(error), |()| Error::Stopped)
        });
        let end = end.unwrap_or_else(|error| self.abort(error));
        self.mailbox.end(&end);
    }

    /// Returns once it has been told to stop, has nothing left to do, and has closed its communicators.
    fn work(&mut self) -> Result<()> {
        self.device.ignore_other_threads_captures()?;
        loop {
            let mut state = self.mailbox.state.lock();
            match state.commands.pop_front() {
                Some(command) => {
                    drop(state);
                    self.poller.check()?;
                    match command {
                        Command::Connect(set, inits) => self.connect(set, *inits)?,
                        Command::Run(task) => self.launch(task)?,
                        Command::Release(set) => self.release(set)?,
                    }
                    self.poller.restart();
                }
                // A task that has been handed back can wait to be retired. Whoever needs that notifies.
                None if !self.in_flight.is_empty() && self.mailbox.options.finish_early => {
                    self.mailbox.arrived.wait_for(&mut state, MAX_POLL_INTERVAL);
                    drop(state);
                }
                None if !self.in_flight.is_empty() => {
                    drop(state);
                    self.poller.pause()?;
                }
                None if state.deadline.is_some() => {
                    drop(state);
                    self.poller.check()?;
                    self.mailbox.stop(self.mailbox.options.abort_timeout);
                    return self.close(|_| true);
                }
                None if self.poller.waited() < IDLE_SPIN_TIME => {
                    drop(state);
                    std::thread::yield_now();
                }
                None => {
                    self.mailbox.arrived.wait(&mut state);
                    drop(state);
                }
            }
            self.retire()?;
        }
    }

    fn connect(&mut self, set: usize, inits: CommSet<CommInit>) -> Result<()> {
        if NCCL_HAS_FAILED.swap(false, Ordering::SeqCst) {
            self.poller.until_stream_is_idle(self.device, &self.communicators)?;
            self.device.free_caches()?;
        }
        for init in inits.each() {
            let communicator = self.opening.push_mut(Communicator::start(self.nccl, init)?);
            self.poller.until(|| communicator.is_idle())?;
        }
        let mut opened = self.opening.drain(..);
        if let Some(all) = opened.next() {
            tracing::debug!("NCCL connected the {} ranks of process set {set}", all.size);
            let levels = opened.next().zip(opened.next()).map(Into::into);
            self.communicators.insert(set, CommSet { all, levels });
        }
        Ok(())
    }

    fn launch(&mut self, task: Task) -> Result<()> {
        let is_captured = task.ready.iter().any(Event::is_captured);
        if is_captured {
            // The stream is about to join the capture, and then nothing may ask how far it is.
            self.retire_all()?;
            self.has_graphs = true;
        }
        let Task { set, collective, operands, ready, owners } = task;
        let task = self.in_flight.push_back_mut(InFlight { done: None, ready, buffers: Vec::new(), owners });
        let device = self.device;
        let set = self.communicators.get(&set).ok_or(Error::Stopped)?;
        task.ready.iter().try_for_each(|event| event.precede(device.collectives))?;
        Launcher {
            device,
            set,
            communicators: &self.communicators,
            poller: &mut self.poller,
            buffers: &mut task.buffers,
        }
        .launch(&collective, &operands)?;
        task.done = Some(Arc::new(device.record(device.collectives)?));
        if is_captured || self.mailbox.options.finish_early {
            let finished =
                Finished { outputs: std::mem::take(&mut task.buffers), pending: task.done.clone() };
            if is_captured {
                self.in_flight.clear();
                self.mailbox.state.lock().completed += 1;
            }
            self.mailbox.finish(finished);
        }
        Ok(())
    }

    /// Finishes the tasks that the GPU has run.
    fn retire(&mut self) -> Result<()> {
        while let Some(done) = self.in_flight.front().and_then(|task| task.done.as_ref()) {
            // The event comes first, because a kernel also ends when its communicator fails or a peer aborts.
            let has_passed = done.has_passed()?;
            self.poller.check()?;
            check_all(&self.communicators)?;
            let Some(InFlight { buffers, owners, .. }) = self.in_flight.pop_front_if(|_| has_passed) else {
                break;
            };
            drop(owners);
            self.mailbox.state.lock().completed += 1;
            if !self.mailbox.options.finish_early {
                self.mailbox.finish(Finished { outputs: buffers, pending: None });
            }
            self.poller.restart();
        }
        Ok(())
    }

    fn retire_all(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.poller.pause()?;
            self.retire()?;
        }
        Ok(())
    }

    fn release(&mut self, set: usize) -> Result<()> {
        self.retire_all()?;
        self.close(|each| each == set)
    }

    /// Ends the chosen sets' communicators. Peers may still need data that is on its way, so this does not simply abort.
    fn close(&mut self, is_chosen: impl Fn(usize) -> bool) -> Result<()> {
        if self.has_graphs {
            // NCCL would wait for the script to destroy its graphs, which may also be replayed still.
            self.communicators.extract_if(.., |set, _| is_chosen(*set)).for_each(std::mem::forget);
            return Ok(());
        }
        let chosen = self.communicators.iter().filter(|(set, _)| is_chosen(**set));
        for communicator in chosen.flat_map(|(_, set)| set.each()) {
            communicator.finalize()?;
            self.poller.until(|| communicator.is_idle())?;
        }
        let closed = self.communicators.extract_if(.., |set, _| is_chosen(*set));
        let communicators = closed.flat_map(|(_, set)| set.into_each()).collect();
        // This must end well before the watchdog would give the GPU up.
        teardown::destroy(self.device, communicators, self.mailbox.options.abort_timeout / 3);
        Ok(())
    }

    /// A peer's death can show as a CUDA error inside NCCL, so only the context can tell whose fault it is.
    fn diagnose(&self, error: Error) -> Error {
        let Error::Nccl(cause) = &error else { return error };
        NCCL_HAS_FAILED.store(true, Ordering::SeqCst);
        match self.device.probe() {
            Err(Error::Fatal(fault)) => Error::Fatal(format!("{fault}, so {cause}")),
            _ => error,
        }
    }

    /// Aborts every communicator, and returns the error with which the tasks fail.
    fn abort(&mut self, error: Error) -> Error {
        self.mailbox.stop(Duration::ZERO);
        let error = self.diagnose(error);
        tracing::info!("aborting NCCL's communicators: {error}");
        self.mailbox.observer.failed(&error);
        let communicators = std::mem::take(&mut self.communicators).into_values();
        let all = communicators.flat_map(CommSet::into_each).chain(self.opening.drain(..)).collect();
        if teardown::abort(self.device, all).is_err() {
            self.device.mark_stuck();
            std::mem::forget(std::mem::take(&mut self.in_flight));
        }
        self.in_flight.clear();
        let commands = std::mem::take(&mut self.mailbox.state.lock().commands);
        drop(commands);
        error
    }
}
