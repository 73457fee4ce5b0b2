//! Where callers hand requests in, and who gets to drive.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use roundel_collectives::{Alarm, Bell, DataType, Mesh, MeshConfig, Patience, Rank};
use rustc_hash::FxHashSet;

use crate::driver::{Driver, Job};
use crate::request::Signature;
use crate::{
    Buffer, Error, Handle, Layout, Operation, Outcome, Output, Request, Result, SetId, Tensor, validate,
};

/// A caller that waits has nothing better to do with its core.
const CALLER_SPIN: Duration = Duration::from_micros(500);
/// The engine's own thread competes with the backward pass.
const BACKGROUND_SPIN: Duration = Duration::from_micros(30);
/// A caller drives for this long while it waits for other ranks. Then the engine's thread takes
/// over, and the caller is free to be interrupted.
const CALLER_SHIFT: Duration = Duration::from_millis(100);
/// A name and its shapes, encoded.
const LONGEST_SIGNATURE: usize = 1 << 20;

/// Tuning that must be equal on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Small allreduces that are ready together are fused up to this size. Which are ready
    /// together depends on timing, so 0 gives the same bits on every run.
    pub fusion_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { fusion_bytes: usize::MAX }
    }
}

#[derive(Default)]
struct State {
    submitted: VecDeque<Job>,
    names_in_use: FxHashSet<(SetId, String)>,
    sets: Vec<Arc<[Rank]>>,
    /// Here while no thread drives.
    driver: Option<Box<Driver>>,
    /// The driving thread waits for a round, and must be rung for a new submission.
    wants_bell: bool,
    failure: Option<Error>,
}

/// What the callers and the driving thread share.
pub(crate) struct Desk {
    state: Mutex<State>,
    work: Condvar,
    pub(crate) bell: Bell,
}

impl Desk {
    /// Moves new submissions to `fresh`, and says whether that holds any.
    pub(crate) fn collect(&self, fresh: &mut VecDeque<Job>, else_ring: bool) -> bool {
        let mut state = self.state.lock();
        fresh.append(&mut state.submitted);
        state.wants_bell = else_ring && fresh.is_empty();
        !fresh.is_empty()
    }

    pub(crate) fn publish_sets(&self, sets: &[Arc<[Rank]>]) {
        self.state.lock().sets = sets.to_vec();
    }

    pub(crate) fn finish(&self, job: Job, output: Result<Output>) {
        let Job { signature, tensors, handle, .. } = job;
        if let Some(name) = signature.name {
            self.state.lock().names_in_use.remove(&(signature.set, name));
        }
        if let Some(handle) = handle {
            handle.resolve(output.map(|output| Outcome { tensors, output }));
        }
    }

    fn drive(
        &self,
        mut driver: Box<Driver>,
        patience: Patience,
        goal: Option<&Handle>,
        deadline: Option<Instant>,
    ) {
        let outcome = catch_unwind(AssertUnwindSafe(|| driver.drive(self, patience, goal, deadline)))
            .unwrap_or_else(|_| {
                Err(Error::ShutDown("the engine panicked, which is a bug in Roundel".into()))
            });
        let mut state = self.state.lock();
        if let Some(failure) = outcome.err().or_else(|| state.failure.clone()) {
            drop(state);
            return self.fail(failure, Some(driver));
        }
        if driver.is_needed() || !state.submitted.is_empty() {
            self.work.notify_one();
        }
        state.driver = Some(driver);
    }

    /// Stops the engine for good. Dropping the driver closes its links, which tells the peers.
    fn fail(&self, failure: Error, driver: Option<Box<Driver>>) {
        let mut state = self.state.lock();
        let failure = state.failure.get_or_insert(failure).clone();
        let (submitted, driver) = (std::mem::take(&mut state.submitted), driver.or(state.driver.take()));
        drop(state);
        self.work.notify_one();
        for job in driver.into_iter().flat_map(|driver| driver.abandon()).chain(submitted) {
            self.finish(job, Err(failure.clone()));
        }
    }

    fn work_in_background(&self) {
        let mut state = self.state.lock();
        while state.failure.is_none() {
            let has_submissions = !state.submitted.is_empty();
            let Some(driver) = state.driver.take_if(|driver| has_submissions || driver.is_needed()) else {
                self.work.wait(&mut state);
                continue;
            };
            drop(state);
            self.drive(driver, Patience { spin: BACKGROUND_SPIN, interrupted: None }, None, None);
            state = self.state.lock();
        }
    }
}

/// One rank's engine. Any thread may use it.
pub struct Engine {
    desk: Arc<Desk>,
    rank: Rank,
    alarm: Arc<Alarm>,
    interrupted: Option<fn() -> bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Returns when all ranks have started. Waiting callers ask `interrupted` every 100 ms.
    pub fn start(config: MeshConfig, settings: Settings, interrupted: Option<fn() -> bool>) -> Result<Self> {
        let (rank, alarm) = (config.rank, config.alarm.clone());
        let mut mesh = Mesh::new(config)?;
        mesh.patience.interrupted = interrupted;
        let sets = vec![(0..mesh.size()).map(Rank).collect()];
        let state =
            State { sets, driver: Some(Box::new(Driver::connect(mesh, settings)?)), ..State::default() };
        let desk = Arc::new(Desk { state: Mutex::new(state), work: Condvar::new(), bell: Bell::new()? });
        let background = desk.clone();
        let thread = std::thread::Builder::new()
            .name("roundel-engine".into())
            .spawn(move || background.work_in_background())?;
        let engine = Self { desk, rank, alarm, interrupted, thread: Mutex::new(Some(thread)) };
        engine.compare(settings)?;
        Ok(engine)
    }

    /// Ranks that fused differently would silently mix up their tensors.
    fn compare(&self, settings: Settings) -> Result<()> {
        let mine = (settings.fusion_bytes as u64).to_le_bytes();
        let layout = Layout { dtype: DataType::Int64, shape: vec![1] };
        let tensors = vec![Tensor { layout, buffer: Buffer::Host(Box::new(mine.to_vec())) }];
        let request = Request {
            set: SetId::GLOBAL,
            name: Some("init".into()),
            operation: Operation::Allgather,
            tensors,
        };
        let Output::Gathered(all) = self.run(request)?.output else { return Ok(()) };
        match all.iter().flat_map(|all| all.bytes.chunks(mine.len())).position(|theirs| theirs != mine) {
            Some(other) => Err(Error::Invalid(format!(
                "HOROVOD_FUSION_THRESHOLD differs between ranks {} and {other}. Set it alike on all.",
                self.rank
            ))),
            None => Ok(()),
        }
    }

    /// Starts a request in the background.
    pub fn submit(&self, request: Request) -> Result<Handle> {
        let handle = self.enqueue(request)?;
        self.desk.work.notify_one();
        Ok(handle)
    }

    /// Runs a request to its end, on this thread if the engine is idle.
    pub fn run(&self, request: Request) -> Result<Outcome> {
        self.wait(&self.enqueue(request)?)
    }

    /// Waits for a request. After [`Error::Interrupted`] it may be waited for again.
    pub fn wait(&self, handle: &Handle) -> Result<Outcome> {
        let driver = self.desk.state.lock().driver.take();
        if let Some(driver) = driver {
            let patience = Patience { spin: CALLER_SPIN, interrupted: self.interrupted };
            self.desk.drive(driver, patience, Some(handle), Some(Instant::now() + CALLER_SHIFT));
        }
        loop {
            if let Some(outcome) = handle.take_within(CALLER_SHIFT) {
                return outcome;
            }
            if self.interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
    }

    /// Fails all that is pending, here and so on the other ranks.
    pub fn shut_down(&self) {
        let reason = "this rank called shutdown()";
        self.desk.fail(Error::ShutDown(reason.into()), None);
        self.alarm.raise(reason);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }

    fn enqueue(&self, request: Request) -> Result<Handle> {
        let Request { set, name, operation, mut tensors } = request;
        let layouts = tensors.iter().map(|tensor| tensor.layout.clone()).collect();
        let signature =
            Signature { set, name, operation, layouts, on_device: tensors.iter().any(Tensor::is_on_device) };
        let invalid = |problem: &str| Error::Invalid(format!("{signature}: {problem}"));
        let encoded = postcard::to_io(&signature, Vec::with_capacity(64))
            .ok()
            .filter(|encoded| encoded.len() <= LONGEST_SIGNATURE)
            .ok_or_else(|| Error::Invalid("a request's name and shapes may take 1 MiB at most".into()))?;
        validate::tensors(&signature, &mut tensors).map_err(invalid)?;

        let mut state = self.desk.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        validate::ranks(&signature, self.rank, &state.sets).map_err(|problem| invalid(&problem))?;
        if signature.name.as_ref().is_some_and(|name| !state.names_in_use.insert((set, name.clone()))) {
            return Err(invalid(
                "it has the same name as another tensor that is still in flight. Give each its own name.",
            ));
        }
        let handle = Handle::default();
        state.submitted.push_back(Job { signature, encoded, tensors, handle: Some(handle.clone()) });
        if std::mem::take(&mut state.wants_bell) {
            self.desk.bell.ring();
        }
        Ok(handle)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
