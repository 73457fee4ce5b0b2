//! The back end on NCCL. It hands collectives to the NCCL thread, which starts with the first of them.

use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;

use roundel_collectives::AbortSignal;
use roundel_gpu::nccl::Version;
use roundel_gpu::{self as gpu, Device, NcclThread};
use rustc_hash::FxHashMap;

use super::collective::{Collective, CollectiveKind, NewBuffer, Results};
use super::interface::{AsyncWork, Backend, BackendListener, Completion, Context, Execution, Support};
use super::nccl_bootstrap;
use crate::capabilities::{NcclCapabilities, NcclObstacle};
use crate::error::{Error, Result};
use crate::failure::StopCause;
use crate::operation::SetId;
use crate::settings::Settings;
use crate::tracker::OpTracker;

/// Older versions are known to hang in an abort, or in the non-blocking mode that it needs.
const MIN_VERSION_FOR_SAFE_ABORTS: Version = Version(22_700);

/// Whether a process set uses NCCL. All its ranks decide alike.
enum SetState {
    Connected,
    /// Its GPU tensors are left to a later back end.
    Unavailable,
    /// NCCL is unavailable, but some rank requires it.
    Required(NcclObstacle),
}

pub(super) struct Nccl {
    settings: Settings,
    abort_signal: Arc<AbortSignal>,
    tracker: Arc<OpTracker>,
    sets: FxHashMap<SetId, SetState>,
    work: Arc<NcclWork>,
}

/// The collective in the NCCL thread's terms, if NCCL can run it.
fn translate(collective: &Collective<'_, '_>) -> Option<gpu::Collective> {
    if collective.device.is_none() || collective.has_joined_ranks {
        return None;
    }
    match collective.kind {
        CollectiveKind::Allreduce { reduction, .. } => Some(gpu::Collective::Allreduce(reduction)),
        CollectiveKind::Reducescatter(reduction) => Some(gpu::Collective::Reducescatter(reduction)),
        CollectiveKind::Broadcast { root } => Some(gpu::Collective::Broadcast(root)),
        CollectiveKind::Allgather => Some(gpu::Collective::Allgather),
        CollectiveKind::Alltoall => {
            Some(gpu::Collective::Alltoall(collective.operands[0].send_counts.clone()))
        }
        _ => None,
    }
}

fn warn_of_unsafe_aborts() {
    static WARNED: Once = Once::new();
    if let Ok(gpu::nccl::Library { version, .. }) = gpu::nccl::library()
        && *version < MIN_VERSION_FOR_SAFE_ABORTS
    {
        WARNED.call_once(|| {
            tracing::warn!(
                "NCCL {version} can hang when a worker is lost, which restarts the survivors. For an elastic job use {MIN_VERSION_FOR_SAFE_ABORTS} or later."
            );
        });
    }
}

impl Nccl {
    pub(super) fn new(settings: Settings, abort_signal: Arc<AbortSignal>, tracker: Arc<OpTracker>) -> Self {
        Self { settings, abort_signal, tracker, sets: FxHashMap::default(), work: Arc::default() }
    }

    /// The capabilities from the engine's start cannot decide this. Only a set's first GPU tensor tells
    /// which GPU each rank uses, and a framework may have loaded its NCCL since then.
    fn connect(&self, context: &mut Context<'_>, set: SetId, device: &'static Device) -> Result<SetState> {
        let group = context.group;
        let own = NcclCapabilities::detect(&self.settings, Some(device));
        let all = nccl_bootstrap::exchange(context.mesh, group, &own)?;
        if let Some(obstacle) = NcclObstacle::find(context.members.iter().copied().zip(&all)) {
            if all.iter().any(|rank| rank.is_required) {
                return Ok(SetState::Required(obstacle));
            }
            if group.position() == 0 {
                obstacle.warn_once();
                self.tracker.note_gpu_fallback(&obstacle.to_string());
            }
            return Ok(SetState::Unavailable);
        }
        if self.settings.is_elastic && group.position() == 0 {
            warn_of_unsafe_aborts();
        }
        let is_hierarchical = self.settings.overrides.hierarchical == Some(true) && set == SetId::GLOBAL;
        let slots = self.settings.slots.filter(|slots| is_hierarchical && (2..group.size()).contains(slots));
        let inits = nccl_bootstrap::share_ids(context.mesh, group, slots)?;
        self.start_thread(device)?.connect(set.0, inits);
        Ok(SetState::Connected)
    }

    fn start_thread(&self, device: &'static Device) -> Result<&NcclThread> {
        if let Some(thread) = self.work.thread.get() {
            return Ok(thread);
        }
        let options = gpu::Options {
            finish_early: self.settings.async_completion,
            abort_timeout: self.settings.gpu_abort_timeout,
        };
        let observer =
            Observer { listener: self.work.listener.get().cloned(), abort_signal: self.abort_signal.clone() };
        let thread = NcclThread::start(device, options, Box::new(observer))?;
        Ok(self.work.thread.get_or_init(|| thread))
    }
}

impl Backend for Nccl {
    fn prepare(&mut self, context: &mut Context<'_>, collective: &Collective<'_, '_>) -> Result<()> {
        if let Some(device) = collective.device
            && !self.sets.contains_key(&collective.set)
            && translate(collective).is_some()
        {
            let state = self.connect(context, collective.set, device)?;
            self.sets.insert(collective.set, state);
        }
        Ok(())
    }

    fn supports(&self, collective: &Collective<'_, '_>) -> Support {
        match translate(collective).and_then(|_| self.sets.get(&collective.set)) {
            Some(SetState::Connected) => Support::Yes,
            Some(SetState::Required(obstacle)) => Support::Refused(obstacle.refusal()),
            Some(SetState::Unavailable) | None => Support::No,
        }
    }

    fn execute(&mut self, _: &mut Context<'_>, collective: &mut Collective<'_, '_>) -> Result<Execution> {
        let translated = translate(collective).expect("it supports only what it can translate");
        let operands = collective.operands.iter_mut().map(|operand| gpu::Operand {
            address: operand.buffer.device_address(),
            bytes: operand.bytes,
            dtype: operand.dtype,
            counts: std::mem::take(&mut operand.counts),
            output: operand.output.as_ref().map(|output| output.device_address()),
            lasting: operand.buffer.take_lasting(),
        });
        let task = gpu::Task {
            set: collective.set.0,
            collective: translated,
            operands: operands.collect(),
            ready: std::mem::take(&mut collective.ready),
            owners: Box::new(collective.take_owners()),
        };
        let work = self.work.clone();
        Ok(Execution::Deferred(Box::new(move |complete| work.run(task, complete))))
    }

    fn release(&mut self, set: SetId) {
        if let (Some(SetState::Connected), Some(thread)) = (self.sets.remove(&set), self.work.thread.get()) {
            thread.release(set.0);
        }
    }

    fn async_work(&self) -> Option<Arc<dyn AsyncWork>> {
        Some(self.work.clone())
    }
}

/// The NCCL thread, once it has started.
#[derive(Default)]
struct NcclWork {
    thread: OnceLock<NcclThread>,
    listener: OnceLock<Weak<dyn BackendListener>>,
}

impl NcclWork {
    fn run(&self, task: gpu::Task, complete: Completion) {
        let results = |gpu::Finished { outputs, pending }| Results {
            new_buffers: outputs.into_iter().map(NewBuffer::Device).collect(),
            pending,
        };
        let thread = self.thread.get().expect("connecting a set starts the thread");
        thread.run(task, Box::new(move |outcome| complete(outcome.map(results).map_err(Error::from))));
    }
}

impl AsyncWork for NcclWork {
    fn set_listener(&self, listener: Weak<dyn BackendListener>) {
        self.listener.get_or_init(|| listener);
    }

    fn is_busy(&self) -> bool {
        self.thread.get().is_some_and(NcclThread::is_busy)
    }

    fn submitted(&self) -> u64 {
        self.thread.get().map_or(0, NcclThread::tasks_submitted)
    }

    fn has_run(&self, count: u64) -> Result<bool> {
        self.thread.get().map_or(Ok(true), |thread| Ok(thread.has_run(count)?))
    }

    fn abort(&self, grace: Duration) {
        if let Some(thread) = self.thread.get() {
            thread.stop(grace);
        }
    }

    fn join(&self) {
        if let Some(thread) = self.thread.get() {
            thread.join();
        }
    }
}

/// Passes what the NCCL thread and its watchdog report on to the engine.
struct Observer {
    listener: Option<Weak<dyn BackendListener>>,
    abort_signal: Arc<AbortSignal>,
}

impl Observer {
    fn listener(&self) -> Option<Arc<dyn BackendListener>> {
        self.listener.as_ref()?.upgrade()
    }
}

impl gpu::Observer for Observer {
    fn is_aborted(&self) -> bool {
        self.abort_signal.check().is_err()
    }

    fn watch_peers(&self) {
        if let Some(listener) = self.listener() {
            listener.watch_peers();
        }
    }

    fn failed(&self, error: &gpu::Error) {
        let (failure, cause): (Error, _) = match (self.abort_signal.check(), error) {
            // After an abort, the thread's error is only a consequence.
            (Err(aborted), _) => (aborted.into(), StopCause::Fault),
            (Ok(()), gpu::Error::Nccl(cause)) => (error.clone().into(), StopCause::Nccl(cause.clone())),
            (Ok(()), _) => (error.clone().into(), StopCause::Fault),
        };
        if let Some(listener) = self.listener() {
            listener.stop(failure.clone(), cause);
        }
        self.abort_signal.raise(failure.to_string());
    }
}
