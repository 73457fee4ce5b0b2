//! Where callers hand requests in.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use roundel_collectives::{DataType, Mesh, MeshConfig, Patience, Rank};
use roundel_gpu::{Device, Event, Stream};

use crate::census::{self, Card};
use crate::desk::Desk;
use crate::driver::{Driver, Job};
use crate::request::Signature;
use crate::{
    Buffer, Error, Handle, Layout, Operation, Outcome, Output, Request, Result, SetId, Settings, Tensor,
    validate,
};

/// A caller that waits has nothing better to do with its core.
const CALLER_SPIN: Duration = Duration::from_micros(500);
/// A caller drives for this long while it waits for other ranks. Then the engine's thread takes
/// over, and the caller is free to be interrupted.
const CALLER_SHIFT: Duration = Duration::from_millis(100);
/// A name and its shapes, encoded.
const LONGEST_SIGNATURE: usize = 1 << 20;

/// One rank's engine. Any thread may use it.
pub struct Engine {
    desk: Arc<Desk>,
    rank: Rank,

    interrupted: Option<fn() -> bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Returns when all ranks have started. Waiting callers ask `interrupted` every 100 ms.
    pub fn start(config: MeshConfig, settings: Settings, interrupted: Option<fn() -> bool>) -> Result<Self> {
        let (rank, alarm) = (config.rank, config.alarm.clone());
        let mut mesh = Mesh::new(config)?;
        mesh.patience.interrupted = interrupted;
        let size = mesh.size();
        let desk = Desk::new(Driver::connect(mesh, settings)?, size, alarm)?;
        let background = desk.clone();
        let thread = std::thread::Builder::new()
            .name("roundel-engine".into())
            .spawn(move || background.work_in_background())?;
        let engine = Self { desk, rank, interrupted, thread: Mutex::new(Some(thread)) };
        engine.compare(settings)?;
        Ok(engine)
    }

    /// Ranks that fused differently would silently mix up their tensors.
    fn compare(&self, settings: Settings) -> Result<()> {
        let garbled = |_| {
            Error::ShutDown("another rank cannot be understood; it may run another version of Roundel".into())
        };
        let mine = (settings.fusion_bytes, settings.hierarchical, Card::own(None, settings.require_nccl));
        let bytes = postcard::to_stdvec(&mine).map_err(garbled)?;
        let layout = Layout { dtype: DataType::Uint8, shape: vec![bytes.len()] };
        let tensors = vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }];
        let request = Request {
            set: SetId::GLOBAL,
            name: Some("init".into()),
            operation: Operation::Allgather,
            tensors,
        };
        let Output::Gathered(all) = self.run(request)?.output else { return Ok(()) };
        let (mut rest, mut cards) = (&all[0].bytes[..], Vec::new());
        while !rest.is_empty() {
            let ((fusion_bytes, hierarchical, card), after): ((usize, bool, Card), _) =
                postcard::take_from_bytes(rest).map_err(garbled)?;
            let differences = [
                ("HOROVOD_FUSION_THRESHOLD", fusion_bytes != mine.0),
                ("HOROVOD_HIERARCHICAL_ALLREDUCE", hierarchical != mine.1),
            ];
            if let Some((variable, _)) = differences.iter().find(|(_, differs)| *differs) {
                let (rank, other) = (self.rank, cards.len());
                return Err(Error::Invalid(format!(
                    "{variable} differs between ranks {rank} and {other}. Set it alike on all."
                )));
            }
            cards.push(card);
            rest = after;
        }
        match census::obstacle(&cards, &(0..cards.len()).map(Rank).collect::<Vec<_>>()) {
            Some(obstacle) if cards.iter().any(|card| card.demands_nccl) => {
                return Err(Error::Invalid(census::refusal(&obstacle)));
            }
            Some(obstacle) if self.rank.0 == 0 && cards.iter().any(Card::has_nccl) => {
                census::warn_once(&obstacle)
            }
            _ => {}
        }
        Ok(())
    }

    /// Starts a request in the background.
    pub fn submit(&self, request: Request) -> Result<Handle> {
        let handle = self.enqueue(request)?;
        self.desk.wake();
        Ok(handle)
    }

    /// Runs a request to its end, on this thread if the engine is idle.
    pub fn run(&self, request: Request) -> Result<Outcome> {
        self.wait(&self.enqueue(request)?)
    }

    /// Waits for a request. After [`Error::Interrupted`] it may be waited for again.
    pub fn wait(&self, handle: &Handle) -> Result<Outcome> {
        let (patience, started) =
            (Patience { spin: CALLER_SPIN, interrupted: self.interrupted }, Instant::now());
        self.desk.drive_if_idle(patience, handle, started + CALLER_SHIFT);
        while handle.is_on_gpu() && started.elapsed() < CALLER_SPIN {
            std::thread::yield_now();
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

    /// Waits for the GPU to run all that has been handed back early, and fails if any of it did.
    pub fn settle(&self) -> Result<()> {
        let started = Instant::now();
        while self.desk.gpu_is_unsettled()? {
            std::thread::sleep((started.elapsed() / 128).min(CALLER_SHIFT));
            if started.elapsed() > CALLER_SHIFT && self.interrupted.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
        Ok(())
    }

    /// Fails all that is pending, here and so on the other ranks.
    pub fn shut_down(&self) {
        self.desk.close("this rank called shutdown()");
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        // The driving thread may have started it in the meantime.
        self.desk.join_gpu();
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

        let ready = ready_events(&tensors).map_err(|error| match error {
            roundel_gpu::Error::Unsupported(problem) => invalid(&problem),
            error => error.into(),
        })?;
        let handle = Handle::default();
        self.desk
            .accept(Job { signature, encoded, tensors, ready, handle: Some(handle.clone()) }, self.rank)?;
        Ok(handle)
    }
}

/// This must run on the caller's thread, before the framework queues more work.
fn ready_events(tensors: &[Tensor]) -> roundel_gpu::Result<Vec<Event>> {
    let place = |tensor: &Tensor| {
        if let Buffer::Device(memory) = &tensor.buffer { Some((memory.device, memory.stream)) } else { None }
    };
    let mut places: Vec<_> = tensors.iter().filter_map(place).collect();
    places.dedup();
    places.into_iter().map(|(device, stream)| Device::get(device)?.record(Stream(stream))).collect()
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}
