//! What the callers, the driving thread and the GPU's thread share, and who gets to drive.

mod gpu;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use roundel_collectives::{AbortSignal, Rank, WaitPolicy, Waker};
use roundel_gpu::{Backend, Event};
use rustc_hash::FxHashSet;

use crate::caller::{Caller, Turns};
use crate::driver::{Driver, Job};
use crate::express::{SmallAllreduce, Trip};
use crate::tracker::{self, OpTracker};
use crate::{DeadlockHandler, Error, Handle, Outcome, Output, Result, SetId, validate};

/// The engine's own thread competes with the backward pass.
const BACKGROUND_SPIN: Duration = Duration::from_micros(30);
/// After a goodbye nobody watches the links, so this bounds the wait for a peer that dies later.
const GPU_TIMEOUT_AFTER_GOODBYE: Duration = Duration::from_secs(600);

/// How the engine came to stop.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// This rank shuts down.
    Leaving,
    /// A peer has said goodbye, so its GPU has done its part.
    PeerLeft,
    /// Some rank may have aborted, and an aborted kernel hands its peers rubbish.
    Broken,
}

impl Ending {
    /// How long the GPU may go on with what it has been given.
    fn grace(self) -> Duration {
        match self {
            Self::Leaving | Self::PeerLeft => GPU_TIMEOUT_AFTER_GOODBYE,
            Self::Broken => Duration::ZERO,
        }
    }
}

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
    /// Requests with GPU tensors that have not been handed back.
    gpu_requests: usize,
    failure: Option<Error>,
    ending: Option<Ending>,
}

pub(crate) struct Desk {
    state: Mutex<State>,
    work: Condvar,
    pub(crate) waker: Waker,
    pub(crate) tracker: Arc<OpTracker>,
    pub(crate) deadlock_handler: OnceLock<DeadlockHandler>,
    abort_signal: Arc<AbortSignal>,
    gpu: OnceLock<Backend>,
    gpu_work_outlasts_settle: AtomicBool,
    gpu_is_slow: AtomicBool,
    /// What NCCL said, if that is what stopped the engine.
    pub(crate) nccl_failure: OnceLock<String>,
    me: Weak<Self>,
}

impl Desk {
    pub(crate) fn new(driver: Driver, size: usize, abort_signal: Arc<AbortSignal>) -> Result<Arc<Self>> {
        let state = State {
            sets: vec![(0..size).map(Rank).collect()],
            driver: Some(Box::new(driver)),
            ..State::default()
        };
        let (waker, tracker) = (Waker::new()?, Arc::new(OpTracker::new()?));
        Ok(Arc::new_cyclic(|me| Self {
            state: Mutex::new(state),
            work: Condvar::new(),
            waker,
            tracker,
            deadlock_handler: OnceLock::new(),
            abort_signal,
            gpu: OnceLock::new(),
            gpu_work_outlasts_settle: AtomicBool::new(false),
            gpu_is_slow: AtomicBool::new(false),
            nccl_failure: OnceLock::new(),
            me: me.clone(),
        }))
    }

    pub(crate) fn accept(&self, mut job: Job, rank: Rank) -> Result<()> {
        let (mut state, signature) = (self.state.lock(), &job.signature);
        let invalid = |problem: &str| Error::Invalid(format!("{signature}: {problem}"));
        if let Some(failure) = &state.failure {
            return Err(failure.for_request(signature));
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
        job.op_id = self.tracker.open(&job.signature, tracker::now());
        state.gpu_requests += usize::from(job.signature.on_device);
        state.submitted.push_back(job);
        if std::mem::take(&mut state.wants_bell) {
            self.waker.wake();
        }
        Ok(())
    }

    pub(crate) fn wake(&self) {
        self.work.notify_one();
    }

    pub(crate) fn drive_if_idle(&self, wait_policy: WaitPolicy, goal: &Handle, deadline: Instant) {
        let driver = self.state.lock().driver.take();
        driver.into_iter().for_each(|driver| self.drive(driver, wait_policy, Some(goal), Some(deadline)));
    }

    /// Moves new submissions to `fresh`, and says whether that holds any.
    pub(crate) fn collect(&self, fresh: &mut VecDeque<Job>, else_ring: bool) -> bool {
        let mut state = self.state.lock();
        fresh.append(&mut state.submitted);
        state.wants_bell = else_ring && fresh.is_empty();
        !fresh.is_empty()
    }

    /// Fails once the engine has stopped, which it does before the GPU's thread aborts anything.
    pub(crate) fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn sets(&self) -> Vec<Arc<[Rank]>> {
        self.state.lock().sets.clone()
    }

    pub(crate) fn publish_sets(&self, sets: Vec<Arc<[Rank]>>) {
        self.state.lock().sets = sets;
    }

    pub(crate) fn finish(&self, job: Job, output: Result<Output>, pending: Option<Arc<Event>>) {
        let Job { signature, tensors, handle, op_id, .. } = job;
        self.tracker.close(op_id, &signature.layouts, output.is_err());
        let mut state = self.state.lock();
        state.gpu_requests -= usize::from(signature.on_device);
        if let Some(name) = signature.name {
            state.names_in_use.remove(&(signature.set, name));
        } else {
            state.turns.leave(signature.set, signature.caller);
        }
        drop(state);
        if let Some(handle) = handle {
            handle.resolve(output.map(|output| Outcome { tensors, output, pending }));
        }
    }

    /// `Declined` also after a failure, so that the ordinary way reports it.
    pub(crate) fn try_small_allreduce(
        &self,
        call: &mut SmallAllreduce<'_>,
        wait_policy: WaitPolicy,
        shift: Duration,
    ) -> Trip {
        let mut state = self.state.lock();
        let is_idle = state.submitted.is_empty()
            && state.names_in_use.is_empty()
            && state.turns.is_empty()
            && !self.tracker.is_recording();
        let Some(driver) = state.driver.take_if(|_| is_idle) else { return Trip::Declined };
        let caller = state.turns.enter(SetId::GLOBAL, call.caller());
        drop(state);
        let trip = self.lend(driver, |driver| driver.try_small_allreduce(self, call, wait_policy, shift));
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
        wait_policy: WaitPolicy,
        goal: Option<&Handle>,
        deadline: Option<Instant>,
    ) {
        self.lend(driver, |driver| driver.drive(self, wait_policy, goal, deadline));
    }

    /// Lets this thread work with the driver, and then puts it back, or stops the engine if the work failed.
    fn lend<T>(&self, mut driver: Box<Driver>, work: impl FnOnce(&mut Driver) -> Result<T>) -> Option<T> {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| work(&mut driver))).unwrap_or_else(|_| Err(Error::Panicked));
        let mut state = self.state.lock();
        if let Some(failure) = outcome.as_ref().err().or(state.failure.as_ref()).cloned() {
            drop(state);
            let ending = if driver.heard_goodbye() { Ending::PeerLeft } else { Ending::Broken };
            self.fail(failure, ending, Some(driver));
        } else {
            if driver.is_needed() || self.gpu_is_waiting() || !state.submitted.is_empty() {
                self.work.notify_one();
            }
            state.driver = Some(driver);
        }
        outcome.ok()
    }

    /// Stops the engine for good. Dropping the driver closes its links, which tells the peers.
    fn fail(&self, failure: Error, ending: Ending, driver: Option<Box<Driver>>) {
        let mut state = self.state.lock();
        let failure = state.failure.get_or_insert(failure).clone();
        let ending = *state.ending.get_or_insert(ending);
        let (submitted, mut driver) = (std::mem::take(&mut state.submitted), driver.or(state.driver.take()));
        drop(state);
        self.work.notify_one();
        if let Some(gpu) = self.gpu.get() {
            gpu.stop(ending.grace());
        }
        if let Some(driver) = driver.as_mut().filter(|_| ending == Ending::Leaving && !self.gpu_is_busy()) {
            driver.say_goodbye();
        }
        for job in driver.into_iter().flat_map(|driver| driver.abandon()).chain(submitted) {
            let failure = failure.for_request(&job.signature);
            self.finish(job, Err(failure), None);
        }
    }

    /// Aborts what the GPU has yet to run, so [`synchronize`](Self::settle) first.
    pub(crate) fn close(&self, failure: Error, reason: &str) {
        let ending = if self.abort_signal.check().is_ok() { Ending::Leaving } else { Ending::Broken };
        self.fail(failure, ending, None);
        self.abort_signal.raise(reason);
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
            self.drive(driver, WaitPolicy { spin: BACKGROUND_SPIN, interrupted: None }, None, None);
            state = self.state.lock();
        }
    }
}
