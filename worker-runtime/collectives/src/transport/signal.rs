//! Ways for another thread to end a wait on the mesh.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, Result};

/// Wakes a thread whether it spins or sleeps.
#[derive(Debug)]
pub struct Waker {
    rung: AtomicBool,
    clapper: UnixStream,
    ear: UnixStream,
}

impl Waker {
    /// A silent bell.
    pub fn new() -> io::Result<Self> {
        let (clapper, ear) = UnixStream::pair()?;
        clapper.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        Ok(Self { rung: AtomicBool::new(false), clapper, ear })
    }

    /// Ends the current or the next wait.
    pub fn wake(&self) {
        self.rung.store(true, Ordering::SeqCst);
        // A full socket is already readable.
        let _ = (&self.clapper).write(&[0]);
    }

    /// Whether the bell has rung since this was last asked.
    pub(crate) fn take_ring(&self) -> bool {
        self.rung.load(Ordering::SeqCst) && self.rung.swap(false, Ordering::SeqCst)
    }

    /// Lets the next sleep last. Call it before looking at whatever the bell announces.
    pub(crate) fn drain(&self) {
        let _ = (&self.ear).read(&mut [0; 1024]);
    }

    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.ear, PollFlags::IN)
    }
}

/// Ends every wait on a mesh, for good.
#[derive(Debug)]
pub struct AbortSignal {
    reason: OnceLock<String>,
    departure: OnceLock<String>,
    waker: Waker,
}

impl AbortSignal {
    /// An alarm that has not been raised.
    pub fn new() -> io::Result<Self> {
        Ok(Self { reason: OnceLock::new(), departure: OnceLock::new(), waker: Waker::new()? })
    }

    /// Raises the alarm. The first reason is kept.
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

    /// Fails if the alarm has been raised.
    pub fn check(&self) -> Result<()> {
        self.reason.get().map_or(Ok(()), |reason| Err(Error::Aborted(reason.clone())))
    }

    /// Sleeps until one of `watched` is ready, `timeout` passes or a signal arrives.
    pub(crate) fn sleep<'a>(
        &'a self,
        watched: &mut Vec<PollFd<'a>>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        watched.push(self.waker.poll_fd());
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let outcome = rustix::event::poll(watched, timeout.as_ref());
        watched.pop();
        match outcome {
            Ok(_) | Err(rustix::io::Errno::INTR) => self.check(),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }
}
