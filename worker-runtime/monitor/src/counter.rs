//! Where rank 0 hands a few seconds of timeline to a caller in its own pod.

use std::fs;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::line::write_some;
use super::trace::{ENDING, Trace};
use roundel_engine::tracker;

/// The recording ends early if the caller falls this far behind.
const MOST_UNSENT: usize = 32 << 20;
const ASK_WITHIN: Duration = Duration::from_secs(1);
const FETCH_WITHIN: Duration = Duration::from_secs(60);

struct Customer {
    stream: UnixStream,
    trace: Trace,
    recording: bool,
    /// When the recording ends, and after that when the caller's time does.
    until: Instant,
}

impl Drop for Customer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// It serves one caller at a time. The next waits in the backlog.
pub(crate) struct Counter {
    path: PathBuf,
    listener: UnixListener,
    customer: Option<Customer>,
}

impl Counter {
    pub(crate) fn open(port: u16) -> io::Result<Self> {
        let path = roundel_membership::timeline_socket(port);
        // A process that was killed leaves its socket behind.
        let _ = fs::remove_file(&path);
        let counter = Self { listener: UnixListener::bind(&path)?, path, customer: None };
        fs::set_permissions(&counter.path, fs::Permissions::from_mode(0o600))?;
        counter.listener.set_nonblocking(true).map(|()| counter)
    }

    pub(crate) fn trace(&mut self) -> Option<&mut Trace> {
        self.customer.as_mut().filter(|customer| customer.recording).map(|customer| &mut customer.trace)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.customer.as_ref().map(|customer| customer.until)
    }

    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        match &self.customer {
            None => PollFd::new(&self.listener, PollFlags::IN),
            Some(Customer { stream, trace, .. }) if trace.text.is_empty() => {
                PollFd::new(stream, PollFlags::IN)
            }
            Some(Customer { stream, .. }) => PollFd::new(stream, PollFlags::IN | PollFlags::OUT),
        }
    }

    pub(crate) fn serve(&mut self, closing: bool) {
        if self.customer.is_none() && !closing {
            self.customer = self.admit().ok();
        }
        self.customer.take_if(|customer| {
            let Customer { stream, trace, recording, until } = customer;
            let now = Instant::now();
            if *recording && (closing || now >= *until || trace.text.len() > MOST_UNSENT) {
                trace.text.extend(ENDING);
                (*recording, *until) = (false, now + FETCH_WITHIN);
            }
            let has_left = !stream.read(&mut [0]).is_err_and(|error| super::line::is_transient(&error));
            has_left
                || write_some(&*stream, &mut trace.text).is_err()
                || (!*recording && (trace.text.is_empty() || now >= *until))
        });
    }

    fn admit(&self) -> io::Result<Customer> {
        let (mut stream, mut seconds) = (self.listener.accept()?.0, [0; 4]);
        stream.set_read_timeout(Some(ASK_WITHIN))?;
        stream.read_exact(&mut seconds)?;
        stream.set_nonblocking(true)?;
        let until = Instant::now() + Duration::from_secs(u32::from_le_bytes(seconds).into());
        Ok(Customer { stream, trace: Trace::new(tracker::now(), false), recording: true, until })
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.serve(true);
        let _ = fs::remove_file(&self.path);
    }
}
