//! The GPU's thread, which launches tasks and sees them through.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::backend::{Command, Shared};
use crate::launch::Launcher;
use crate::nccl::{Communicator, Library};
use crate::watch::{SPIN, Watch};
use crate::{Buffer, Device, Error, Event, Finished, Result, Seat, Task, Team, teardown};

/// NCCL reports its own lack of memory as any other CUDA error. So after any failure of NCCL's, the
/// next communicators get all the room that there is.
static NCCL_HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Each process set's communicators.
pub(crate) type Teams = BTreeMap<usize, Team<Communicator>>;

/// Fails if any communicator has.
pub(crate) fn check_all(teams: &Teams) -> Result<()> {
    teams.values().flat_map(Team::each).try_for_each(|communicator| communicator.is_idle().map(drop))
}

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
    teams: Teams,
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
        self.device.ignore_other_threads_captures()?;
        loop {
            let mut inbox = self.shared.inbox.lock();
            match inbox.commands.pop_front() {
                Some(command) => {
                    drop(inbox);
                    self.watch.check()?;
                    match command {
                        Command::Connect(team, seats) => self.connect(team, *seats)?,
                        Command::Run(task) => self.launch(task)?,
                        Command::Release(team) => self.release(team)?,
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
        if NCCL_HAS_FAILED.swap(false, Ordering::SeqCst) {
            self.watch.until_at_rest(self.device, &self.teams)?;
            self.device.free_caches()?;
        }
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
        Launcher { device, team, teams: &self.teams, watch: &mut self.watch, buffers: &mut flight.buffers }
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
            check_all(&self.teams)?;
            let Some(Flight { buffers, owners, .. }) = self.flights.pop_front_if(|_| has_passed) else {
                break;
            };
            drop(owners);
            self.shared.inbox.lock().run += 1;
            if !self.shared.options.finish_early {
                self.shared.finish(Finished { outputs: buffers, pending: None });
            }
            self.watch.restart();
        }
        Ok(())
    }

    fn release(&mut self, team: usize) -> Result<()> {
        while !self.flights.is_empty() {
            self.watch.pause()?;
            self.land()?;
        }
        self.close(|each| each == team)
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

    /// A peer's death can show as a CUDA error inside NCCL, so only the context can tell whose fault it is.
    fn diagnose(&self, error: Error) -> Error {
        let Error::Nccl(cause) = &error else { return error };
        NCCL_HAS_FAILED.store(true, Ordering::SeqCst);
        match self.device.probe() {
            Err(Error::Fatal(fault)) => Error::Fatal(format!("{fault}, so {cause}")),
            _ => error,
        }
    }

    /// Returns the error with which the tasks fail.
    fn abort(&mut self, error: Error) -> Error {
        self.shared.stop(Duration::ZERO);
        let error = self.diagnose(error);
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
