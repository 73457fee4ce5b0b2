//! How the GPU's thread waits: it polls, so that any wait can end in an abort.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::Shared;
use crate::worker::{Teams, check_all};
use crate::{Device, Error, Result};

/// Most collectives end within this, and a sleep would add a good part to them.
pub(crate) const SPIN: Duration = Duration::from_millis(2);
pub(crate) const MAX_NAP: Duration = Duration::from_millis(2);

/// Paces a wait, and ends it when the back end must stop. There is no other deadline.
pub(crate) struct Watch {
    shared: Arc<Shared>,
    since: Instant,
}

impl Watch {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, since: Instant::now() }
    }

    pub(crate) fn restart(&mut self) {
        self.since = Instant::now();
    }

    pub(crate) fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    /// Fails once it is time to abort. The alarm concerns only tasks, since a clean shutdown raises it too.
    pub(crate) fn check(&self) -> Result<()> {
        let inbox = self.shared.inbox.lock();
        let is_late = inbox.deadline.is_some_and(|deadline| deadline <= Instant::now());
        if is_late || (inbox.is_busy() && self.shared.observer.is_alarmed()) {
            return Err(Error::Stopped);
        }
        Ok(())
    }

    pub(crate) fn pause(&mut self) -> Result<()> {
        self.check()?;
        let waited = self.waited();
        if waited < SPIN {
            std::thread::yield_now();
        } else {
            self.shared.arrived.wait_for(&mut self.shared.inbox.lock(), MAX_NAP.min(waited / 128));
        }
        Ok(())
    }

    /// Waits until the GPU has run every collective that is queued.
    pub(crate) fn until_at_rest(&mut self, device: &'static Device, teams: &Teams) -> Result<()> {
        let end = device.record(device.collectives)?;
        self.until(|| check_all(teams).and_then(|()| end.has_passed()))
    }

    pub(crate) fn until(&mut self, mut is_over: impl FnMut() -> Result<bool>) -> Result<()> {
        self.restart();
        while !is_over()? {
            self.pause()?;
        }
        Ok(())
    }
}
