//! The desk's dealings with the GPU's thread, which starts with the first tensor for NCCL.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use roundel_collectives::AbortSignal;
use roundel_gpu::{Backend, Device, Finish, Observer, Options, Task};

use super::{Desk, Ending};
use crate::{Error, Result, SetId};

impl Desk {
    pub(crate) fn start_gpu(&self, device: &'static Device, options: Options) -> Result<&Backend> {
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu);
        }
        let gpu = Backend::start(
            device,
            options,
            Box::new(GpuObserver { desk: self.me.clone(), abort_signal: self.abort_signal.clone() }),
        )?;
        Ok(self.gpu.get_or_init(|| gpu))
    }

    pub(crate) fn run_on_gpu(&self, task: impl FnOnce(Arc<Self>) -> (Task, Finish)) -> Result<()> {
        let (gpu, me) = self.gpu.get().zip(self.me.upgrade()).ok_or(roundel_gpu::Error::Stopped)?;
        let (task, finish) = task(me);
        gpu.run(task, finish);
        Ok(())
    }

    pub(crate) fn release_on_gpu(&self, set: SetId) {
        if let Some(gpu) = self.gpu.get() {
            gpu.release(set.0);
        }
    }

    /// Whether somebody should watch the links, for the GPU's sake.
    pub(crate) fn gpu_is_waiting(&self) -> bool {
        self.gpu_is_slow.load(Ordering::SeqCst)
            && (self.gpu_is_busy() || !self.gpu_is_slow.swap(false, Ordering::SeqCst))
    }

    pub(super) fn gpu_is_busy(&self) -> bool {
        self.gpu.get().is_some_and(Backend::is_busy)
    }

    /// Waits, by calling `pause`, until the GPU has run all that it has been given so far.
    pub(crate) fn synchronize(&self, mut pause: impl FnMut() -> Result<()>) -> Result<()> {
        if let Some(gpu) = self.gpu.get() {
            let given = gpu.tasks_given();
            while !gpu.has_run(given).map_err(|error| self.failure_or(error))? {
                pause()?;
            }
        }
        self.gpu_work_outlasts_settle.store(self.has_gpu_work(), Ordering::SeqCst);
        Ok(())
    }

    /// The requests come first, because one that is handed back early is then the back end's alone.
    fn has_gpu_work(&self) -> bool {
        let requests = self.state.lock().gpu_requests;
        requests > 0 || self.gpu_is_busy()
    }

    /// Whether an allreduce's data may travel with its request. `synchronize` cannot wait for a request that
    /// is unmatched, so this rank may yet abort it and spoil what a peer takes for settled. Data that is
    /// held back until all ranks have asked shows that this rank had not aborted by then.
    pub(crate) fn may_vote_early(&self) -> bool {
        if self.gpu_work_outlasts_settle.load(Ordering::SeqCst) && !self.has_gpu_work() {
            self.gpu_work_outlasts_settle.store(false, Ordering::SeqCst);
        }
        !self.gpu_work_outlasts_settle.load(Ordering::SeqCst)
    }

    pub(crate) fn join_gpu(&self) {
        self.gpu.get().into_iter().for_each(Backend::join);
    }

    /// What stopped the engine says more than what then became of the GPU's work, unless that is this
    /// rank's own trouble.
    pub(crate) fn failure_or(&self, error: roundel_gpu::Error) -> Error {
        match self.check() {
            Err(failure)
                if !matches!(error, roundel_gpu::Error::Fatal(_) | roundel_gpu::Error::OutOfMemory) =>
            {
                failure
            }
            _ => error.into(),
        }
    }
}

struct GpuObserver {
    desk: Weak<Desk>,
    abort_signal: Arc<AbortSignal>,
}

impl Observer for GpuObserver {
    fn is_alarmed(&self) -> bool {
        self.abort_signal.check().is_err()
    }

    fn watch_peers(&self) {
        if let Some(desk) = self.desk.upgrade() {
            let _state = desk.state.lock();
            desk.gpu_is_slow.store(true, Ordering::SeqCst);
            desk.wake();
        }
    }

    fn failed(&self, error: &roundel_gpu::Error) {
        let failure = self.abort_signal.check().map_or_else(Error::from, |()| error.clone().into());
        if let Some(desk) = self.desk.upgrade() {
            // After a peer's loss, NCCL's error is only an echo.
            if let (roundel_gpu::Error::Nccl(cause), Ok(()), Ok(())) =
                (error, desk.check(), self.abort_signal.check())
            {
                desk.nccl_failure.get_or_init(|| cause.clone());
            }
            desk.fail(failure.clone(), Ending::Broken, None);
        }
        self.abort_signal.raise(failure.to_string());
    }
}
