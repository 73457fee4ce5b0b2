//! How the NCCL thread waits: it polls, so that any wait can end in an abort.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::communicators::{Communicators, check_all};
use crate::cuda::Device;
use crate::error::{Error, Result};
use crate::host_wait::poll_interval;
use crate::mailbox::Mailbox;

/// Paces a wait, and ends it when the thread must stop. There is no other deadline.
pub(crate) struct Poller {
    mailbox: Arc<Mailbox>,
    since: Instant,
}

impl Poller {
    pub(crate) fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { mailbox, since: Instant::now() }
    }

    pub(crate) fn restart(&mut self) {
        self.since = Instant::now();
    }

    pub(crate) fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    /// Fails once it is time to abort. The abort signal counts only while there are tasks, since a
    /// clean shutdown raises it too.
    pub(crate) fn check(&self) -> Result<()> {
        let state = self.mailbox.state.lock();
        let is_late = state.deadline.is_some_and(|deadline| deadline <= Instant::now());
        if is_late || (state.is_busy() && self.mailbox.observer.is_aborted()) {
            return Err(Error::Stopped);
        }
        Ok(())
    }

    pub(crate) fn pause(&mut self) -> Result<()> {
        self.check()?;
        match poll_interval(self.waited()) {
            Some(interval) => _ = self.mailbox.arrived.wait_for(&mut self.mailbox.state.lock(), interval),
            None => std::thread::yield_now(),
        }
        Ok(())
    }

    /// Waits until the GPU has run every collective that is queued.
    pub(crate) fn until_stream_is_idle(
        &mut self,
        device: &'static Device,
        communicators: &Communicators,
    ) -> Result<()> {
        let end = device.record(device.collectives)?;
        self.until(|| check_all(communicators).and_then(|()| end.has_passed()))
    }

    pub(crate) fn until(&mut self, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        self.restart();
        while !is_over()? {
            self.pause()?;
        }
        Ok(())
    }
}
