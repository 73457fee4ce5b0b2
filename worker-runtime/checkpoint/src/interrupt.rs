use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Ends a wait on the script's thread when the user presses Ctrl-C. The default never does.
#[derive(Clone, Copy, Debug, Default)]
pub struct InterruptCheck(pub Option<fn() -> bool>);

impl InterruptCheck {
    /// Python runs signal handlers only when it is asked to, so a wait must wake up to ask.
    const INTERVAL: Duration = Duration::from_millis(100);

    /// Calls `wait` until it gives a value. Each call may block for the time that it is given.
    pub fn wait_for<T>(self, mut wait: impl FnMut(Duration) -> Option<T>) -> Result<T> {
        loop {
            if let Some(value) = wait(Self::INTERVAL) {
                return Ok(value);
            }
            if self.0.is_some_and(|interrupted| interrupted()) {
                return Err(Error::Interrupted);
            }
        }
    }

    /// Sleeps, unless it is interrupted.
    pub fn sleep(self, duration: Duration) -> Result<()> {
        let end = Instant::now() + duration;
        self.wait_for(|limit| {
            std::thread::sleep(limit.min(end.saturating_duration_since(Instant::now())));
            (Instant::now() >= end).then_some(())
        })
    }
}
