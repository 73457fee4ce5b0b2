//! Decides which thread runs the progress engine, and takes the engine down when it stops.
//!
//! A waiting caller runs the progress engine itself, which saves a small collective two thread switches.
//! Whatever is left goes to the background thread, `roundel-engine`.
//!
//! No thread ever blocks on the progress engine's lock. One that finds it taken leaves its work to the
//! holder, who looks for submissions and for a failure after letting go. A fence on each side makes sure
//! that either the lock is seen free or the work is seen.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use roundel_collectives::{AbortSignal, WaitPolicy};

use crate::backend::BackendListener;
use crate::error::{Error, Result};
use crate::failure::{Failure, StopCause};
use crate::fast_path::{FastPathOutcome, SmallAllreduce};
use crate::handle::Handle;
use crate::progress::ProgressEngine;
use crate::shared::Shared;

/// The background thread spins only briefly, because it competes with the backward pass.
const BACKGROUND_SPIN_TIME: Duration = Duration::from_micros(30);

pub(crate) struct Scheduler {
    /// `None` once the engine has stopped.
    progress: Mutex<Option<ProgressEngine>>,
    background: OnceLock<Thread>,
    shared: Shared,
    abort_signal: Arc<AbortSignal>,
}

impl Scheduler {
    /// Starts the background thread, which ends when the engine stops.
    pub(crate) fn start(
        progress: ProgressEngine,
        shared: Shared,
        abort_signal: Arc<AbortSignal>,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let progress = Mutex::new(Some(progress));
        let scheduler = Arc::new(Self { progress, background: OnceLock::new(), shared, abort_signal });
        let listener: Weak<Self> = Arc::downgrade(&scheduler);
        scheduler.shared.gpu_work.set_listener(&(listener as Weak<dyn BackendListener>));
        let theirs = scheduler.clone();
        let thread = std::thread::Builder::new()
            .name("roundel-engine".into())
            .spawn(move || theirs.run_in_background())?;
        scheduler.background.get_or_init(|| thread.thread().clone());
        Ok((scheduler, thread))
    }

    fn run_in_background(&self) {
        while self.shared.failure.get().is_none() {
            std::thread::park();
            self.drive(WaitPolicy { spin: BACKGROUND_SPIN_TIME, interrupted: None }, None, None);
        }
    }

    pub(crate) fn wake_background(&self) {
        if let Some(thread) = self.background.get() {
            thread.unpark();
        }
    }

    /// Runs [`ProgressEngine::drive`] on this thread, unless another thread has the progress engine.
    pub(crate) fn drive(&self, wait_policy: WaitPolicy, goal: Option<&Handle>, deadline: Option<Instant>) {
        fence(Ordering::SeqCst);
        self.with_progress(|progress| progress.drive(wait_policy, goal, deadline));
    }

    /// Declines also after a failure, so that the ordinary path reports it.
    pub(crate) fn try_fast_path(
        &self,
        call: &mut SmallAllreduce<'_>,
        wait_policy: WaitPolicy,
        timeout: Duration,
    ) -> FastPathOutcome {
        self.with_progress(|progress| progress.try_fast_path(call, wait_policy, timeout))
            .unwrap_or(FastPathOutcome::Declined)
    }

    /// Lends the progress engine to `work`, if it is free. An error or a panic in `work` stops the engine.
    fn with_progress<T>(&self, work: impl FnOnce(&mut ProgressEngine) -> Result<T>) -> Option<T> {
        let mut guard = self.progress.try_lock()?;
        let progress = guard.as_mut()?;
        let outcome =
            self.shared.failure.check().and_then(|()| {
                catch_unwind(AssertUnwindSafe(|| work(progress))).unwrap_or(Err(Error::Panicked))
            });
        if let Err(error) = &outcome {
            let cause = if progress.peer_shut_down() { StopCause::PeerShutdown } else { StopCause::Fault };
            self.shared.failure.set(error.clone(), cause);
        }
        let is_needed = progress.is_needed();
        drop(guard);
        fence(Ordering::SeqCst);
        if self.shared.failure.get().is_some() {
            self.tear_down();
        } else if is_needed
            || self.shared.queue.has_submissions()
            || self.shared.gpu_work.needs_links_watched()
        {
            self.wake_background();
        }
        outcome.ok()
    }

    /// Stops the engine at this rank's own wish, and ends the wait of whichever thread is running it.
    pub(crate) fn shut_down(&self, error: Error, reason: &str) {
        let cause = if self.abort_signal.check().is_ok() { StopCause::Shutdown } else { StopCause::Fault };
        self.stop(error, cause);
        self.abort_signal.raise(reason);
    }

    /// Aborts the back ends, closes the links, which tells the peers, and fails every request that the
    /// GPU does not have. If another thread has the progress engine, it does the rest when it lets go.
    fn tear_down(&self) {
        let Some(Failure { error, cause }) = self.shared.failure.get() else { return };
        self.shared.gpu_work.abort(cause.gpu_grace());
        fence(Ordering::SeqCst);
        let progress = self.progress.try_lock().and_then(|mut progress| progress.take());
        self.wake_background();
        let mut unfinished = VecDeque::new();
        if let Some(mut progress) = progress {
            if *cause == StopCause::Shutdown && !self.shared.gpu_work.is_busy() {
                progress.announce_shutdown();
            }
            unfinished = progress.close();
        }
        self.shared.queue.take(&mut unfinished, false);
        for op in unfinished {
            let error = error.for_request(&op.signature);
            self.shared.queue.complete(op, Err(error), None);
        }
    }
}

impl BackendListener for Scheduler {
    fn watch_peers(&self) {
        self.shared.gpu_work.note_slow();
        self.wake_background();
    }

    fn stop(&self, error: Error, cause: StopCause) {
        self.shared.failure.set(error, cause);
        self.tear_down();
    }
}
