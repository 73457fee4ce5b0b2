//! How another thread ends every wait on a mesh.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use roundel_net::Waker;
use rustix::event::PollFd;

use crate::{Error, Result};

/// Ends every wait on a mesh, for good.
#[derive(Debug)]
pub struct AbortSignal {
    reason: OnceLock<String>,
    departure: OnceLock<String>,
    /// Never drained, so that every later sleep ends at once too.
    waker: Waker,
}

impl AbortSignal {
    /// A signal that has not been raised.
    pub fn new() -> io::Result<Self> {
        Ok(Self { reason: OnceLock::new(), departure: OnceLock::new(), waker: Waker::new()? })
    }

    /// Raises the signal. The first reason is kept.
    pub fn raise(&self, reason: impl Into<String>) {
        self.reason.get_or_init(|| reason.into());
        self.waker.wake();
    }

    /// Says that some rank has ended. Links go on working, but a link that is slow to open now
    /// fails with `reason`, since its other end may never come.
    pub fn note_departure(&self, reason: impl Into<String>) {
        self.departure.get_or_init(|| reason.into());
    }

    pub(crate) fn departure(&self) -> Option<&str> {
        self.departure.get().map(String::as_str)
    }

    /// Fails if the signal has been raised.
    pub fn check(&self) -> Result<()> {
        self.reason.get().map_or(Ok(()), |reason| Err(Error::Aborted(reason.clone())))
    }

    /// As [`roundel_net::poll`], but fails once this signal is raised.
    pub(crate) fn poll<'a>(&'a self, watched: &mut Vec<PollFd<'a>>, timeout: Option<Duration>) -> Result<()> {
        watched.push(self.waker.poll_fd());
        let outcome = roundel_net::poll(watched, timeout);
        watched.pop();
        outcome?;
        self.check()
    }
}
