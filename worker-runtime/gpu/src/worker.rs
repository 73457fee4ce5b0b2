//! The GPU's thread, which launches tasks and sees them through.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::backend::{Command, Shared};
use crate::launch::Launcher;
use crate::nccl::{Communicator, Library};
use crate::watch::{SPIN, Watch};
use crate::{Buffer, Device, Error, Event, Finished, Result, Seat, Task, Team, teardown};

/// A wrong network setting must not make an elastic job reset for ever.
const MOST_FAILURES_IN_A_ROW: u32 = 5;

static FAILURES_IN_A_ROW: AtomicU32 = AtomicU32::new(0);

/// A task that the GPU may be working on.
struct Flight {
    /// There is none until all of the task is queued.
    done: Option<Arc<Event>>,
    /// Destroying an event can block behind a stuck kernel, so these last as long as the task.
    ready: Vec<Event>,
    buffers: Vec<Buffer>,
    owners: Box<dyn Any + Send>,
}

pub(crate) struct Worker {
    device: &'static Device,
    nccl: &'static Library,
    shared: Arc<Shared>,
    watch: Watch,
    teams: BTreeMap<usize, Team<Communicator>>,
    /// Those of a team that is being set up. If that fails, they are aborted with the others.
    opening: Vec<Communicator>,
    flights: VecDeque<Flight>,
}

impl Worker {
    pub(crate) fn new(device: &'static Device, nccl: &'static Library, shared: Arc<Shared>) -> Self {
        let watch = Watch::new(shared.clone());
        Self {
            device,
            nccl,
            shared,
            watch,
            teams: BTreeMap::new(),
            opening: Vec::new(),
            flights: VecDeque::new(),
        }
    }

    pub(crate) fn run(mut self) {
        // NCCL takes its device from the thread's current context.
        let device = self.device;
        let end = device.as_current(|| {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.work())).unwrap_or_else(|_| {
                Err(Error::Fatal("the GPU's thread panicked, which is a bug in Roundel".into()))
            });
            outcome.map_or_else(|error| self.abort(error), |()| Error::Stopped)
        });
        let end = end.unwrap_or_else(|error| self.abort(error));
        self.shared.end(&end);
    }

    /// Returns once it has been told to stop, has nothing left to do, and has closed its communicators.
    fn work(&mut self) -> Result<()> {
        loop {
            let mut inbox = self.shared.inbox.lock();
            match inbox.commands.pop_front() {
                Some(command) => {
                    drop(inbox);
                    self.watch.check()?;
                    match command {
                        Command::Connect(team, seats) => self.connect(team, *seats)?,
                        Command::Run(task) => self.launch(task)?,
                    }
                    self.watch.restart();
                }
                None if !self.flights.is_empty() => {
                    drop(inbox);
                    self.watch.pause()?;
                }
                None if inbox.deadline.is_some() => {
                    drop(inbox);
                    self.watch.check()?;
                    self.shared.stop(self.shared.options.abort_timeout);
                    return self.close(|_| true);
                }
                None if self.watch.waited() < SPIN / 8 => {
                    drop(inbox);
                    std::thread::yield_now();
                }
                None => {
                    self.shared.arrived.wait(&mut inbox);
                    drop(inbox);
                }
            }
            self.land()?;
        }
    }

    fn connect(&mut self, team: usize, seats: Team<Seat>) -> Result<()> {
        for seat in seats.each() {
            let communicator = self.opening.push_mut(Communicator::start(self.nccl, seat)?);
            self.watch.until(|| communicator.is_idle())?;
        }
        let mut opened = self.opening.drain(..);
        let (all, levels) = (opened.next(), opened.next().zip(opened.next()).map(Into::into));
        self.teams.extend(all.map(|all| (team, Team { all, levels })));
        Ok(())
    }

    fn launch(&mut self, task: Task) -> Result<()> {
        let Task { team, collective, parts, ready, owners } = task;
        let flight = self.flights.push_back_mut(Flight { done: None, ready, buffers: Vec::new(), owners });
        let (device, team) = (self.device, self.teams.get(&team).ok_or(Error::Stopped)?);
        flight.ready.iter().try_for_each(|event| event.precede(device.collectives))?;
        Launcher { device, team, watch: &mut self.watch, buffers: &mut flight.buffers }
            .launch(&collective, &parts)?;
        flight.done = Some(Arc::new(device.record(device.collectives)?));
        if self.shared.options.finish_early {
            let outputs = std::mem::take(&mut flight.buffers);
            self.shared.finish(Finished { outputs, pending: flight.done.clone() });
        }
        Ok(())
    }

    /// Finishes the tasks that the GPU has run.
    fn land(&mut self) -> Result<()> {
        while let Some(done) = self.flights.front().and_then(|flight| flight.done.as_ref()) {
            // The event comes first, because a kernel also ends when its communicator fails or a peer aborts.
            let has_passed = done.has_passed()?;
            self.watch.check()?;
            self.teams
                .values()
                .flat_map(Team::each)
                .try_for_each(|communicator| communicator.is_idle().map(drop))?;
            let Some(Flight { buffers, owners, .. }) = self.flights.pop_front_if(|_| has_passed) else {
                break;
            };
            drop(owners);
            FAILURES_IN_A_ROW.store(0, Ordering::Relaxed);
            self.shared.inbox.lock().run += 1;
            if !self.shared.options.finish_early {
                self.shared.finish(Finished { outputs: buffers, pending: None });
            }
            self.watch.restart();
        }
        Ok(())
    }

    /// Ends the chosen teams. Peers may still need data that is on its way, so this does not simply abort.
    fn close(&mut self, is_chosen: impl Fn(usize) -> bool) -> Result<()> {
        let chosen = self.teams.iter().filter(|(team, _)| is_chosen(**team));
        for communicator in chosen.flat_map(|(_, team)| team.each()) {
            communicator.finalize()?;
            self.watch.until(|| communicator.is_idle())?;
        }
        let closed = self.teams.extract_if(.., |team, _| is_chosen(*team));
        let communicators = closed.flat_map(|(_, team)| team.into_each()).collect();
        // This must end well before the watchdog would give the GPU up.
        teardown::destroy(self.device, communicators, self.shared.options.abort_timeout / 3);
        Ok(())
    }

    /// Returns the error with which the tasks fail.
    fn abort(&mut self, error: Error) -> Error {
        let error = match error {
            Error::Network(cause)
                if FAILURES_IN_A_ROW.fetch_add(1, Ordering::Relaxed) + 1 >= MOST_FAILURES_IN_A_ROW =>
            {
                Error::Fatal(format!(
                    "{cause}. That is {MOST_FAILURES_IN_A_ROW} times in a row. NCCL_DEBUG=INFO shows more"
                ))
            }
            error => error,
        };
        self.shared.stop(Duration::ZERO);
        self.shared.observer.failed(&error);
        let teams = std::mem::take(&mut self.teams).into_values();
        let all = teams.flat_map(Team::into_each).chain(self.opening.drain(..)).collect();
        if teardown::abort(self.device, all).is_err() {
            self.device.is_wedged.store(true, Ordering::SeqCst);
            std::mem::forget(std::mem::take(&mut self.flights));
        }
        self.flights.clear();
        let commands = std::mem::take(&mut self.shared.inbox.lock().commands);
        drop(commands);
        error
    }
}
