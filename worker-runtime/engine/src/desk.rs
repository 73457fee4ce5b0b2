//! What the callers, the driving thread and the GPU's thread share, and who gets to drive.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use roundel_collectives::{Alarm, Bell, Patience, Rank};
use roundel_gpu::{Backend, Device, Event, Observer, Task};
use rustc_hash::FxHashSet;

use crate::caller::{Caller, Turns};
use crate::driver::{Driver, Job};
use crate::express::{Express, Trip};
use crate::journal::{self, Journal};
use crate::{DeadlockHandler, Error, Handle, Outcome, Output, Result, SetId, validate};

/// The engine's own thread competes with the backward pass.
const BACKGROUND_SPIN: Duration = Duration::from_micros(30);
/// A peer that closes its links may simply have finished first, and others may need this GPU to
/// finish too. Where the launcher knows better, its alarm cuts this short.
const GPU_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    submitted: VecDeque<Job>,
    names_in_use: FxHashSet<(SetId, String)>,
    turns: Turns,
    sets: Vec<Arc<[Rank]>>,
    /// Here while no thread drives.
    driver: Option<Box<Driver>>,
    /// The driving thread waits for a round, and must be rung for a new submission.
    wants_bell: bool,
    failure: Option<Error>,
}

pub(crate) struct Desk {
    state: Mutex<State>,
    work: Condvar,
    pub(crate) bell: Bell,
    pub(crate) journal: Journal,
    pub(crate) deadlock_handler: OnceLock<DeadlockHandler>,
    alarm: Arc<Alarm>,
    gpu: OnceLock<Backend>,
    /// Whether the GPU's thread hands results back before the GPU has made them.
    gpu_finishes_early: AtomicBool,
    gpu_is_slow: AtomicBool,
    me: Weak<Self>,
}

impl Desk {
    pub(crate) fn new(driver: Driver, size: usize, alarm: Arc<Alarm>) -> Result<Arc<Self>> {
        let state = State {
            sets: vec![(0..size).map(Rank).collect()],
            driver: Some(Box::new(driver)),
            ..State::default()
        };
        let (bell, journal) = (Bell::new()?, Journal::new()?);
        Ok(Arc::new_cyclic(|me| Self {
            state: Mutex::new(state),
            work: Condvar::new(),
            bell,
            journal,
            deadlock_handler: OnceLock::new(),
            alarm,
            gpu: OnceLock::new(),
            gpu_finishes_early: AtomicBool::new(false),
            gpu_is_slow: AtomicBool::new(false),
            me: me.clone(),
        }))
    }

    pub(crate) fn accept(&self, mut job: Job, rank: Rank) -> Result<()> {
        let (mut state, signature) = (self.state.lock(), &job.signature);
        let invalid = |problem: &str| Error::Invalid(format!("{signature}: {problem}"));
        if let Some(failure) = &state.failure {
            return Err(failure.ending(signature));
        }
        validate::ranks(signature, rank, &state.sets).map_err(|problem| invalid(&problem))?;
        if signature
            .name
            .as_ref()
            .is_some_and(|name| !state.names_in_use.insert((signature.set, name.clone())))
        {
            return Err(invalid(
                "it has the same name as another tensor that is still in flight. Give each its own name.",
            ));
        }
        if state.turns.enter(signature.set, signature.caller) == Caller::Racing {
            // It is still sent, so that every rank gets the error and later requests meet in order.
            job.signature.caller = Caller::Racing;
            job.encoded = job.signature.encode()?;
        }
        job.ticket = self.journal.open(&job.signature, journal::now());
        state.submitted.push_back(job);
        if std::mem::take(&mut state.wants_bell) {
            self.bell.ring();
        }
        Ok(())
    }

    pub(crate) fn wake(&self) {
        self.work.notify_one();
    }

    pub(crate) fn drive_if_idle(&self, patience: Patience, goal: &Handle, deadline: Instant) {
        let driver = self.state.lock().driver.take();
        driver.into_iter().for_each(|driver| self.drive(driver, patience, Some(goal), Some(deadline)));
    }

    /// Moves new submissions to `fresh`, and says whether that holds any.
    pub(crate) fn collect(&self, fresh: &mut VecDeque<Job>, else_ring: bool) -> bool {
        let mut state = self.state.lock();
        fresh.append(&mut state.submitted);
        state.wants_bell = else_ring && fresh.is_empty();
        !fresh.is_empty()
    }

    pub(crate) fn sets(&self) -> Vec<Arc<[Rank]>> {
        self.state.lock().sets.clone()
    }

    pub(crate) fn publish_sets(&self, sets: Vec<Arc<[Rank]>>) {
        self.state.lock().sets = sets;
    }

    pub(crate) fn finish(&self, job: Job, output: Result<Output>, pending: Option<Arc<Event>>) {
        let Job { signature, tensors, handle, ticket, .. } = job;
        self.journal.close(ticket, &signature.layouts, output.is_err());
        if let Some(name) = signature.name {
            self.state.lock().names_in_use.remove(&(signature.set, name));
        } else {
            self.state.lock().turns.leave(signature.set, signature.caller);
        }
        if let Some(handle) = handle {
            handle.resolve(output.map(|output| Outcome { tensors, output, pending }));
        }
    }

    /// `Declined` also after a failure, so that the ordinary way reports it.
    pub(crate) fn express(&self, call: &mut Express<'_>, patience: Patience, shift: Duration) -> Trip {
        let mut state = self.state.lock();
        let is_idle = state.submitted.is_empty()
            && state.names_in_use.is_empty()
            && state.turns.is_empty()
            && !self.journal.is_recording();
        let Some(driver) = state.driver.take_if(|_| is_idle) else { return Trip::Declined };
        let caller = state.turns.enter(SetId::GLOBAL, call.caller());
        drop(state);
        let trip = self.lend(driver, |driver| driver.express(self, call, patience, shift));
        let trip = trip.unwrap_or(Trip::Declined);
        if caller != Caller::Any && !matches!(trip, Trip::Diverted(_)) {
            self.state.lock().turns.leave(SetId::GLOBAL, caller);
        }
        trip
    }

    pub(crate) fn note_name(&self, job: &Job) {
        self.state
            .lock()
            .names_in_use
            .extend(job.signature.name.clone().map(|name| (job.signature.set, name)));
    }

    pub(crate) fn is_in_flight(&self, set: SetId, name: &str) -> bool {
        self.state.lock().names_in_use.contains(&(set, name.into()))
    }

    fn drive(
        &self,
        driver: Box<Driver>,
        patience: Patience,
        goal: Option<&Handle>,
        deadline: Option<Instant>,
    ) {
        self.lend(driver, |driver| driver.drive(self, patience, goal, deadline));
    }

    /// Lets this thread work with the driver, and then puts it back, or stops the engine if the work failed.
    fn lend<T>(&self, mut driver: Box<Driver>, work: impl FnOnce(&mut Driver) -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut driver))).unwrap_or_else(|_| {
            Err(Error::ShutDown("the engine panicked, which is a bug in Roundel".into()))
        });
        let mut state = self.state.lock();
        if let Some(failure) = outcome.as_ref().err().or(state.failure.as_ref()).cloned() {
            drop(state);
            self.fail(failure, Some(driver));
        } else {
            if driver.is_needed() || self.gpu_is_waiting() || !state.submitted.is_empty() {
                self.work.notify_one();
            }
            state.driver = Some(driver);
        }
        outcome.ok()
    }

    /// Stops the engine for good. Dropping the driver closes its links, which tells the peers.
    fn fail(&self, failure: Error, driver: Option<Box<Driver>>) {
        let mut state = self.state.lock();
        let failure = state.failure.get_or_insert(failure).clone();
        let (submitted, driver) = (std::mem::take(&mut state.submitted), driver.or(state.driver.take()));
        drop(state);
        self.work.notify_one();
        self.gpu.get().into_iter().for_each(|gpu| gpu.stop(GPU_GRACE));
        for job in driver.into_iter().flat_map(|driver| driver.abandon()).chain(submitted) {
            let failure = failure.ending(&job.signature);
            self.finish(job, Err(failure), None);
        }
    }

    pub(crate) fn close(&self, reason: &str) {
        self.fail(Error::ShutDown(reason.into()), None);
        // The alarm would abort what the GPU has yet to do for other ranks.
        self.join_gpu();
        self.alarm.raise(reason);
    }

    pub(crate) fn work_in_background(&self) {
        let mut state = self.state.lock();
        while state.failure.is_none() {
            let has_submissions = !state.submitted.is_empty();
            let Some(driver) =
                state.driver.take_if(|driver| has_submissions || driver.is_needed() || self.gpu_is_waiting())
            else {
                self.work.wait(&mut state);
                continue;
            };
            drop(state);
            self.drive(driver, Patience { spin: BACKGROUND_SPIN, interrupted: None }, None, None);
            state = self.state.lock();
        }
    }
}

/// The GPU's thread, which starts with the first tensor for NCCL.
impl Desk {
    pub(crate) fn start_gpu(&self, device: &'static Device, finish_early: bool) -> Result<&Backend> {
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu);
        }
        self.gpu_finishes_early.store(finish_early, Ordering::SeqCst);
        let gpu = Backend::start(
            device,
            finish_early,
            Box::new(GpuObserver { desk: self.me.clone(), alarm: self.alarm.clone() }),
        )?;
        Ok(self.gpu.get_or_init(|| gpu))
    }

    pub(crate) fn run_on_gpu(&self, task: impl FnOnce(Arc<Self>) -> Task) -> Result<()> {
        let (gpu, me) = self.gpu.get().zip(self.me.upgrade()).ok_or(roundel_gpu::Error::Stopped)?;
        gpu.run(task(me));
        Ok(())
    }

    /// Whether somebody should watch the links, for the GPU's sake.
    pub(crate) fn gpu_is_waiting(&self) -> bool {
        self.gpu_is_slow.load(Ordering::SeqCst)
            && (self.gpu.get().is_some_and(Backend::is_busy)
                || !self.gpu_is_slow.swap(false, Ordering::SeqCst))
    }

    pub(crate) fn gpu_is_unsettled(&self) -> Result<bool> {
        let gpu = self.gpu.get().filter(|_| self.gpu_finishes_early.load(Ordering::SeqCst));
        let Some(gpu) = gpu.filter(|gpu| gpu.is_busy()) else { return Ok(false) };
        if gpu.has_ended() && gpu.is_busy() {
            Err(self.failure_or(roundel_gpu::Error::Stopped))
        } else {
            Ok(true)
        }
    }

    pub(crate) fn join_gpu(&self) {
        self.gpu.get().into_iter().for_each(Backend::join);
    }

    /// What stopped the engine says more than what then became of the GPU's work.
    pub(crate) fn failure_or(&self, error: roundel_gpu::Error) -> Error {
        self.state.lock().failure.clone().unwrap_or_else(|| error.into())
    }
}

struct GpuObserver {
    desk: Weak<Desk>,
    alarm: Arc<Alarm>,
}

impl Observer for GpuObserver {
    fn is_alarmed(&self) -> bool {
        self.alarm.check().is_err()
    }

    fn watch_peers(&self) {
        if let Some(desk) = self.desk.upgrade() {
            let _state = desk.state.lock();
            desk.gpu_is_slow.store(true, Ordering::SeqCst);
            desk.wake();
        }
    }

    fn failed(&self, error: &roundel_gpu::Error) {
        let failure = self.alarm.check().map_or_else(Error::from, |()| error.clone().into());
        self.desk.upgrade().into_iter().for_each(|desk| desk.fail(failure.clone(), None));
        self.alarm.raise(failure.to_string());
    }
}
