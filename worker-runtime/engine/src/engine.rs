//! Where callers hand requests in.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use roundel_collectives::{Mesh, MeshConfig, Rank, WaitPolicy};

use crate::caller::Caller;
use crate::desk::Desk;
use crate::driver::{Driver, Job};
use crate::express::{SmallAllreduce, Trip};
use crate::request::Signature;
use crate::tracker::{OpId, OpTracker};
use crate::{
    DeadlockHandler, Error, Handle, Outcome, Request, Result, Settings, Tensor, introduction, validate,
};

/// A caller that waits has nothing better to do with its core.
const CALLER_SPIN: Duration = Duration::from_micros(500);
/// A caller drives for this long while it waits for other ranks. Then the engine's thread takes
/// over, and the caller is free to be interrupted.
const CALLER_SHIFT: Duration = Duration::from_millis(100);

/// One rank's engine. Any thread may use it.
pub struct Engine {
    pub(crate) desk: Arc<Desk>,
    rank: Rank,

    interrupted: Option<fn() -> bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What the monitor may ask of an engine, and do to it.
pub struct EngineControl(Arc<Desk>);

impl EngineControl {
    /// The members of each process set.
    pub fn sets(&self) -> Vec<Arc<[Rank]>> {
        self.0.sets()
    }

    /// Fails all that is pending, because a stall has lasted for too long.
    pub fn stop(&self, reason: &str) {
        self.0.close(Error::Stalled(reason.into()), reason);
    }
}

impl Engine {
    /// Returns when all ranks have started. Waiting callers ask `interrupted` every 100 ms.
    pub fn start(config: MeshConfig, settings: Settings, interrupted: Option<fn() -> bool>) -> Result<Self> {
        let (rank, abort_signal) = (config.rank, config.abort_signal.clone());
        let mut mesh = Mesh::new(config)?;
        mesh.wait_policy.interrupted = interrupted;
        let size = mesh.size();
        let desk = Desk::new(Driver::connect(mesh, settings.clone())?, size, abort_signal)?;
        let background = desk.clone();
        let thread = std::thread::Builder::new()
            .name("roundel-engine".into())
            .spawn(move || background.work_in_background())?;
        let engine = Self { desk, rank, interrupted, thread: Mutex::new(Some(thread)) };
        introduction::compare(&engine, rank, &settings)?;
        Ok(engine)
    }

    /// The record of this rank's requests, which the monitor reads.
    pub fn tracker(&self) -> &Arc<OpTracker> {
        &self.desk.tracker
    }

    /// A handle for a thread that watches the engine.
    pub fn control(&self) -> EngineControl {
        EngineControl(self.desk.clone())
    }

    /// The error of NCCL's that stopped the engine, if one did.
    pub fn nccl_failure(&self) -> Option<&str> {
        self.desk.nccl_failure.get().map(String::as_str)
    }

    /// Starts a request in the background.
    pub fn submit(&self, request: Request) -> Result<Handle> {
        let handle = self.enqueue(request, Handle::default())?;
        self.desk.wake();
        Ok(handle)
    }

    /// Starts a request that nobody waits for. Unless this fails, `then` gets the outcome, on whichever
    /// thread drives the engine. It must not block.
    pub fn submit_then(
        &self,
        request: Request,
        then: impl FnOnce(Result<Outcome>) + Send + 'static,
    ) -> Result<()> {
        self.enqueue(request, Handle::calling(Box::new(then))).map(|_| self.desk.wake())
    }

    /// Runs a request to its end, on this thread if the engine is idle.
    pub fn run(&self, request: Request) -> Result<Outcome> {
        self.wait(&self.enqueue(request, Handle::default())?)
    }

    /// Runs `call` if that can be done by the shortest way. If it returns `false`, nothing has happened.
    pub fn try_small_allreduce(&self, mut call: SmallAllreduce<'_>) -> Result<bool> {
        let wait_policy = WaitPolicy { spin: CALLER_SPIN, interrupted: self.interrupted };
        match self.desk.try_small_allreduce(&mut call, wait_policy, CALLER_SHIFT) {
            Trip::Declined => return Ok(false),
            Trip::Done => {}
            Trip::Diverted(handle) => call.data.copy_from_slice(self.wait(&handle)?.tensors[0].host_bytes()),
        }
        Ok(true)
    }

    /// Waits for a request. After [`Error::Interrupted`] it may be waited for again.
    pub fn wait(&self, handle: &Handle) -> Result<Outcome> {
        let (wait_policy, started) =
            (WaitPolicy { spin: CALLER_SPIN, interrupted: self.interrupted }, Instant::now());
        self.desk.drive_if_idle(wait_policy, handle, started + CALLER_SHIFT);
        while handle.is_on_gpu() && started.elapsed() < CALLER_SPIN {
            std::thread::yield_now();
        }
        loop {
            if let Some(outcome) = handle.take_within(CALLER_SHIFT) {
                return outcome;
            }
            self.resolve_deadlocks(handle)?;
            if self.interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
    }

    /// Whether waiting would return at once. A caller that polls in a loop waits too, so this also
    /// resolves deadlocks.
    pub fn poll(&self, handle: &Handle) -> Result<bool> {
        self.resolve_deadlocks(handle).map(|()| handle.is_done())
    }

    /// Only the first handler counts. Set it before any request that it looks out for is submitted.
    pub fn on_deadlock(&self, handler: DeadlockHandler) {
        self.desk.deadlock_handler.get_or_init(|| handler);
    }

    fn resolve_deadlocks(&self, handle: &Handle) -> Result<()> {
        let Some(handler) = self.desk.deadlock_handler.get() else { return Ok(()) };
        while let Some(deadlock) = handle.take_deadlock() {
            // This rank may have submitted it since the last round.
            if !self.desk.is_in_flight(deadlock.set, &deadlock.name) && !(handler.resolve)(&deadlock) {
                return Err(Error::Interrupted);
            }
        }
        Ok(())
    }

    /// Waits for the GPU to run all that has been matched, handed back or not, and fails if any of it did.
    ///
    /// A peer's abort can leave rubbish here with no error. But if every rank settles and then takes
    /// part in an allreduce in host memory, a rank on which that succeeds has only sound results.
    pub fn synchronize(&self) -> Result<()> {
        let started = Instant::now();
        self.desk.synchronize(|| {
            std::thread::sleep((started.elapsed() / 128).min(CALLER_SHIFT));
            if started.elapsed() > CALLER_SHIFT && self.interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
            Ok(())
        })
    }

    /// Fails all that is pending, here and so on the other ranks. To spare what is queued on the GPU,
    /// [`synchronize`](Self::settle) first.
    pub fn shut_down(&self) {
        self.desk.close(Error::ShutdownCalled, "this rank called shutdown()");
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        self.desk.join_gpu();
    }

    fn enqueue(&self, request: Request, handle: Handle) -> Result<Handle> {
        let Request { set, name, operation, mut tensors } = request;
        let (operation, allocator) = operation.split_allocator();
        let layouts = tensors.iter().map(|tensor| tensor.layout.clone()).collect();
        let (on_device, caller) =
            (tensors.iter().any(Tensor::is_on_device), Caller::current(name.as_deref(), &operation));
        let signature = Signature { set, name, operation, layouts, on_device, caller };
        let invalid = |problem: &str| Error::Invalid(format!("{signature}: {problem}"));
        let encoded = signature.encode()?;
        validate::tensors(&signature, &mut tensors).map_err(invalid)?;

        let ready = crate::tensor::record_ready_events(tensors.iter().map(|tensor| &tensor.buffer)).map_err(
            |error| match error {
                roundel_gpu::Error::Unsupported(problem) => invalid(&problem),
                error => error.into(),
            },
        )?;
        self.desk.accept(
            Job {
                signature,
                encoded,
                tensors,
                ready,
                allocator,
                outputs: Vec::new(),
                handle: Some(handle.clone()),
                op_id: OpId::default(),
            },
            self.rank,
        )?;
        Ok(handle)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
