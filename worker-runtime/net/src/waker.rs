//! Sleeping until a socket is ready, and ending that sleep from another thread.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Sleeps until one of `watched` is ready, `timeout` passes or a signal arrives.
pub fn poll(watched: &mut [PollFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(watched, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Wakes a thread, whether it spins on [`take_wakeup`](Self::take_wakeup) or sleeps on
/// [`poll_fd`](Self::poll_fd).
#[derive(Debug)]
pub struct Waker {
    is_woken: AtomicBool,
    writer: UnixStream,
    reader: UnixStream,
}

impl Waker {
    /// A waker with no wakeup pending.
    pub fn new() -> io::Result<Self> {
        let (writer, reader) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(Self { is_woken: AtomicBool::new(false), writer, reader })
    }

    /// Ends the current or the next wait.
    pub fn wake(&self) {
        self.is_woken.store(true, Ordering::SeqCst);
        // The write fails only if the socket is full, and then it is readable already.
        let _ = (&self.writer).write(&[0]);
    }

    /// Whether [`wake`](Self::wake) has been called since this was last asked. It makes no system call.
    #[inline]
    pub fn take_wakeup(&self) -> bool {
        self.is_woken.load(Ordering::SeqCst) && self.is_woken.swap(false, Ordering::SeqCst)
    }

    /// Is ready from a [`wake`](Self::wake) until the next [`drain`](Self::drain).
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.reader, PollFlags::IN)
    }

    /// Lets the next sleep last. Call it before looking for the news that a wakeup announces, so that
    /// none is lost.
    pub fn drain(&self) {
        let _ = (&self.reader).read(&mut [0; 1024]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wakeup_reaches_both_a_spinning_and_a_sleeping_thread_once() {
        let waker = Waker::new().unwrap();
        let is_ready = || {
            let mut watched = [waker.poll_fd()];
            poll(&mut watched, Some(Duration::ZERO)).unwrap();
            !watched[0].revents().is_empty()
        };
        assert!(!is_ready() && !waker.take_wakeup());
        waker.wake();
        waker.wake();
        assert!(is_ready() && waker.take_wakeup());
        waker.drain();
        assert!(!is_ready() && !waker.take_wakeup());
    }
}
