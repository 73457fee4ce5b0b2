//! How a thread waits for the GPU outside NCCL. It polls, because `cuEventSynchronize` cannot be aborted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use roundel_collectives::AbortSignal;

use crate::cuda::{Device, Event, Stream};
use crate::error::{Error, Result};

/// Most waits end within this, and a sleep would add a good part to them.
pub(crate) const SPIN_TIME: Duration = Duration::from_millis(2);
pub(crate) const MAX_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How long to sleep in a wait that has lasted for `waited`, or `None` to only yield the core. The
/// sleeps add under 1% to the wait.
pub(crate) fn poll_interval(waited: Duration) -> Option<Duration> {
    (waited >= SPIN_TIME).then(|| MAX_POLL_INTERVAL.min(waited / 128))
}

fn pause(started: Instant) {
    match poll_interval(started.elapsed()) {
        Some(interval) => std::thread::sleep(interval),
        None => std::thread::yield_now(),
    }
}

/// Waits for the GPU on the calling thread. A wait has no deadline until the abort signal is raised,
/// since the framework's kernels may take any time.
#[derive(Clone)]
pub struct HostWait {
    /// Ends every wait.
    pub abort_signal: Arc<AbortSignal>,
    /// How long work that this crate has queued may go on after that signal.
    pub abort_timeout: Duration,
}

impl HostWait {
    /// Fails if the abort signal has been raised.
    pub fn check(&self) -> Result<()> {
        self.abort_signal.check().map_err(|reason| Error::Aborted(reason.to_string()))
    }

    /// Waits for the framework's `events`. Nothing of ours is queued behind them, so an abort ends the
    /// wait at once.
    pub fn until_ready(&self, events: &[Event]) -> Result<()> {
        let started = Instant::now();
        for event in events {
            while !event.has_passed()? {
                self.check()?;
                pause(started);
            }
        }
        Ok(())
    }

    /// Waits for all that is queued on `stream`. That work cannot be taken back and uses the caller's
    /// memory, so it gets the abort timeout to end. After that the device [is stuck](Device::is_stuck).
    pub(crate) fn until_stream_is_idle(&self, device: &'static Device, stream: Stream) -> Result<()> {
        let end = device.record(stream)?;
        let started = Instant::now();
        let mut aborted_at = None;
        while !end.has_passed()? {
            if self.check().is_err()
                && aborted_at.get_or_insert_with(Instant::now).elapsed() >= self.abort_timeout
            {
                device.mark_stuck();
                // Destroying an event can block behind the work that is stuck.
                std::mem::forget(end);
                return Err(Error::abort_timed_out(self.abort_timeout));
            }
            pause(started);
        }
        Ok(())
    }
}
