//! The engine's view of collectives that run on a GPU while it goes on with other requests.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::backend::{AsyncWork, BackendListener};
use crate::error::Result;
use crate::queue::SubmissionQueue;

/// The deferred work of all back ends. Any thread may use it.
pub(crate) struct GpuWork {
    backends: Vec<Arc<dyn AsyncWork>>,
    queue: Arc<SubmissionQueue>,
    /// Whether a back end has asked for the links to be watched, since the GPU was last idle.
    is_slow: AtomicBool,
    /// Whether the last [`synchronize`](Self::synchronize) left GPU requests that may not have ended yet.
    outlasts_synchronize: AtomicBool,
}

impl GpuWork {
    pub(crate) fn new(backends: Vec<Arc<dyn AsyncWork>>, queue: Arc<SubmissionQueue>) -> Self {
        Self {
            backends,
            queue,
            is_slow: AtomicBool::new(false),
            outlasts_synchronize: AtomicBool::new(false),
        }
    }

    pub(crate) fn set_listener(&self, listener: &Weak<dyn BackendListener>) {
        for backend in &self.backends {
            backend.set_listener(listener.clone());
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.backends.iter().any(|backend| backend.is_busy())
    }

    pub(crate) fn note_slow(&self) {
        self.is_slow.store(true, Ordering::SeqCst);
    }

    /// Whether the progress engine should watch the links, because the GPU may be waiting for a dead peer.
    pub(crate) fn needs_links_watched(&self) -> bool {
        if !self.is_slow.load(Ordering::SeqCst) {
            return false;
        }
        // A back end repeats its report for as long as it waits, so one that is cleared here is not lost.
        let is_busy = self.is_busy();
        if !is_busy {
            self.is_slow.store(false, Ordering::SeqCst);
        }
        is_busy
    }

    /// Waits, by calling `pause`, until the GPU has run all that it has been given so far.
    pub(crate) fn synchronize(&self, mut pause: impl FnMut() -> Result<()>) -> Result<()> {
        for backend in &self.backends {
            let submitted = backend.submitted();
            while !backend.has_run(submitted)? {
                pause()?;
            }
        }
        self.outlasts_synchronize.store(self.has_requests_or_work(), Ordering::SeqCst);
        Ok(())
    }

    /// The queue is asked first, because a request that completes early is then known only to its back end.
    fn has_requests_or_work(&self) -> bool {
        self.queue.has_gpu_requests() || self.is_busy()
    }

    /// Whether an allreduce's data may travel in the round that announces it.
    ///
    /// Peers take an allreduce after `synchronize` as proof that their GPU results are valid. But
    /// `synchronize` cannot wait for an unmatched request, which this rank may yet abort, spoiling a
    /// peer's result. Data that is held back until all ranks have submitted shows that it had not by then.
    pub(crate) fn allows_inline_allreduce(&self) -> bool {
        if self.outlasts_synchronize.load(Ordering::SeqCst) && !self.has_requests_or_work() {
            self.outlasts_synchronize.store(false, Ordering::SeqCst);
        }
        !self.outlasts_synchronize.load(Ordering::SeqCst)
    }

    /// Aborts what has not run after `grace`.
    pub(crate) fn abort(&self, grace: Duration) {
        for backend in &self.backends {
            backend.abort(grace);
        }
    }

    /// Waits until the back ends' threads have ended or been given up.
    pub(crate) fn join(&self) {
        for backend in &self.backends {
            backend.join();
        }
    }
}
