//! The GPU's thread. It never blocks in CUDA or NCCL: it polls, so that any wait can end in an abort.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::backend::{Command, Shared};
use crate::launch::Launcher;
use crate::nccl::{Communicator, Library};
use crate::{Buffer, Device, Error, Event, Finished, Result, Seat, Task, Team};

/// Most collectives end within this, and a sleep would add a good part to them.
const SPIN: Duration = Duration::from_millis(2);
const WATCH_PEERS_AFTER: Duration = Duration::from_millis(100);
const LONGEST_NAP: Duration = Duration::from_millis(2);
const DRAIN_WITHIN: Duration = Duration::from_secs(30);
/// A wrong network setting must not make an elastic job reset for ever.
const MOST_FAILURES_IN_A_ROW: u32 = 5;

static FAILURES_IN_A_ROW: AtomicU32 = AtomicU32::new(0);

/// Paces a wait, and ends it when the back end must stop. There is no other deadline.
pub(crate) struct Watch {
    shared: Arc<Shared>,
    since: Instant,
    peers_are_watched: bool,
}

impl Watch {
    fn restart(&mut self) {
        (self.since, self.peers_are_watched) = (Instant::now(), false);
    }

    /// Fails once it is time to abort. The alarm concerns only tasks, since a clean shutdown raises it too.
    fn check(&self) -> Result<()> {
        let inbox = self.shared.inbox.lock();
        let is_late = inbox.deadline.is_some_and(|deadline| deadline <= Instant::now());
        if is_late || (inbox.run < inbox.given && self.shared.observer.is_alarmed()) {
            return Err(Error::Stopped);
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.check()?;
        let waited = self.since.elapsed();
        if waited > WATCH_PEERS_AFTER && !std::mem::replace(&mut self.peers_are_watched, true) {
            self.shared.observer.watch_peers();
        }
        if waited < SPIN {
            std::thread::yield_now();
        } else {
            self.shared.arrived.wait_for(&mut self.shared.inbox.lock(), LONGEST_NAP.min(waited / 128));
        }
        Ok(())
    }

    pub(crate) fn until(&mut self, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        self.restart();
        while !is_over()? {
            self.pause()?;
        }
        Ok(())
    }
}

/// A task that the GPU may be working on.
struct Flight {
    /// There is none until all of the task is queued.
    done: Option<Arc<Event>>,
    buffers: Vec<Buffer>,
    owners: Box<dyn Any + Send>,
    finish: Option<Box<dyn FnOnce(Result<Finished>) + Send>>,
}

pub(crate) struct Worker {
    device: &'static Device,
    nccl: &'static Library,
    shared: Arc<Shared>,
    finish_early: bool,
    watch: Watch,
    teams: BTreeMap<usize, Team<Communicator>>,
    /// Those of a team that is being set up. If that fails, they are aborted with the others.
    opening: Vec<Communicator>,
    flights: VecDeque<Flight>,
}

impl Worker {
    pub(crate) fn new(
        device: &'static Device,
        nccl: &'static Library,
        shared: Arc<Shared>,
        finish_early: bool,
    ) -> Self {
        let watch = Watch { shared: shared.clone(), since: Instant::now(), peers_are_watched: false };
        Self {
            device,
            nccl,
            shared,
            finish_early,
            watch,
            teams: BTreeMap::new(),
            opening: Vec::new(),
            flights: VecDeque::new(),
        }
    }

    pub(crate) fn run(mut self) {
        // NCCL takes its device from the thread's current context.
        let device = self.device;
        let outcome = device.within(|| {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.work())).unwrap_or_else(|_| {
                Err(Error::Fatal("the GPU's thread panicked, which is a bug in Roundel".into()))
            });
            match outcome {
                Ok(()) => self.close(),
                Err(error) => self.abort(error),
            }
            Ok(())
        });
        outcome.unwrap_or_else(|error| self.abort(error));
    }

    /// Returns once it has been told to stop and has nothing left to do.
    fn work(&mut self) -> Result<()> {
        loop {
            let mut inbox = self.shared.inbox.lock();
            match inbox.commands.pop_front() {
                Some(command) => {
                    drop(inbox);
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
                    return self.watch.check();
                }
                None if self.watch.since.elapsed() < SPIN / 8 => {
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
        let Task { team, collective, parts, ready, owners, finish } = task;
        let flight = self.flights.push_back_mut(Flight {
            done: None,
            buffers: Vec::new(),
            owners,
            finish: Some(finish),
        });
        let (device, team) = (self.device, self.teams.get(&team).ok_or(Error::Stopped)?);
        ready.iter().try_for_each(|event| event.precede(device.collectives))?;
        Launcher { device, team, watch: &mut self.watch, buffers: &mut flight.buffers }
            .launch(&collective, &parts)?;
        flight.done = Some(Arc::new(device.record(device.collectives)?));
        if let Some(finish) = flight.finish.take_if(|_| self.finish_early) {
            finish(Ok(Finished {
                outputs: std::mem::take(&mut flight.buffers),
                pending: flight.done.clone(),
            }));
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
            let Some(Flight { buffers, owners, finish, .. }) = self.flights.pop_front_if(|_| has_passed)
            else {
                break;
            };
            drop(owners);
            FAILURES_IN_A_ROW.store(0, Ordering::Relaxed);
            self.shared.inbox.lock().run += 1;
            finish
                .into_iter()
                .zip([buffers])
                .for_each(|(finish, outputs)| finish(Ok(Finished { outputs, pending: None })));
            self.watch.restart();
        }
        Ok(())
    }

    /// Peers may still need data that is on its way, so this does not simply abort.
    fn close(&mut self) {
        for communicator in std::mem::take(&mut self.teams).into_values().flat_map(Team::into_each) {
            if communicator.finalize().and_then(|()| self.watch.until(|| communicator.is_idle())).is_ok() {
                communicator.destroy();
            }
        }
    }

    fn abort(&mut self, error: Error) {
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
        let mut inbox = self.shared.inbox.lock();
        inbox.deadline = Some(Instant::now());
        let commands = std::mem::take(&mut inbox.commands);
        drop(inbox);
        self.shared.observer.failed(&error);
        let has_drained = self.abort_communicators();
        self.device.is_wedged.fetch_or(!has_drained, Ordering::SeqCst);
        for Flight { buffers, owners, finish, .. } in self.flights.drain(..) {
            if has_drained {
                drop((buffers, owners));
            } else {
                std::mem::forget((buffers, owners));
            }
            finish.into_iter().for_each(|finish| finish(Err(error.clone())));
        }
        for command in commands {
            if let Command::Run(task) = command {
                (task.finish)(Err(error.clone()));
            }
        }
    }

    /// Returns whether the stream has come to rest, so that its tensors' memory may be used again.
    fn abort_communicators(&mut self) -> bool {
        // An abort waits for the whole GPU, and so for the kernels of the other communicators. So all
        // are aborted at once. On a thread of its own, one that hangs can also be given up.
        let (device, started) = (self.device, Instant::now());
        let all = std::mem::take(&mut self.teams)
            .into_values()
            .flat_map(Team::into_each)
            .chain(self.opening.drain(..));
        let abort = |communicator: Communicator| {
            std::thread::Builder::new().spawn(move || {
                device.within(|| {
                    drop(communicator);
                    Ok(())
                })
            })
        };
        let aborts: Vec<_> = all.flat_map(abort).collect();
        let in_time = |is_over: &dyn Fn() -> bool| {
            while !is_over() && started.elapsed() < DRAIN_WITHIN {
                std::thread::sleep(LONGEST_NAP);
            }
            is_over()
        };
        in_time(&|| aborts.iter().all(JoinHandle::is_finished))
            && device
                .record(device.collectives)
                .is_ok_and(|end| in_time(&|| end.has_passed() != Ok(false)) && end.has_passed() == Ok(true))
    }
}
