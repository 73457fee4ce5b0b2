//! The socket on which rank 0 hands a few seconds of timeline to a client in its own pod.

use std::fs;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use roundel_engine::tracker::{self, Recording};
use roundel_net::socket;
use rustix::event::{PollFd, PollFlags};

use crate::connection::send_some;
use crate::trace::{ENDING, Trace};

/// The recording ends early if the client falls this far behind.
const MAX_UNSENT_BYTES: usize = 32 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the client may take to read the rest, once the recording has ended.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Recording,
    Sending,
}

struct Download {
    stream: UnixStream,
    trace: Trace,
    phase: Phase,
    /// When the phase ends.
    deadline: Instant,
}

impl Download {
    fn end_recording(&mut self) {
        if self.phase == Phase::Recording {
            self.trace.text.extend(ENDING);
            self.phase = Phase::Sending;
            self.deadline = Instant::now() + DOWNLOAD_TIMEOUT;
        }
    }

    /// Sends what it can. Returns `true` if the download is over, for whatever reason.
    fn advance(&mut self) -> bool {
        let now = Instant::now();
        if now >= self.deadline || self.trace.text.len() > MAX_UNSENT_BYTES {
            self.end_recording();
        }
        // The client sends nothing after its request, so anything but silence means that it has left.
        let has_left = !matches!(socket::receive(&self.stream, &mut [0]), Ok(0));
        has_left
            || send_some(&self.stream, &mut self.trace.text).is_err()
            || (self.phase == Phase::Sending && (self.trace.text.is_empty() || now >= self.deadline))
    }
}

impl Drop for Download {
    /// A forked child may hold the socket too, and then closing it would not end the connection.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Serves one client at a time. The next waits in the backlog.
pub(crate) struct TimelineServer {
    path: PathBuf,
    listener: UnixListener,
    download: Option<Download>,
}

impl TimelineServer {
    /// The socket is named after the `port` on which this rank accepts its peers.
    pub(crate) fn open(port: u16) -> io::Result<Self> {
        let path = roundel_membership::timeline_socket(port);
        // A process that was killed leaves its socket behind.
        let _ = fs::remove_file(&path);
        let server = Self { listener: UnixListener::bind(&path)?, path, download: None };
        fs::set_permissions(&server.path, fs::Permissions::from_mode(0o600))?;
        server.listener.set_nonblocking(true)?;
        Ok(server)
    }

    /// The trace that is being recorded for a client.
    pub(crate) fn trace(&mut self) -> Option<&mut Trace> {
        let download = self.download.as_mut()?;
        (download.phase == Phase::Recording).then_some(&mut download.trace)
    }

    /// When to call [`serve`](Self::serve), even if [`poll_fd`](Self::poll_fd) is not ready.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.download.as_ref().map(|download| download.deadline)
    }

    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        match &self.download {
            None => PollFd::new(&self.listener, PollFlags::IN),
            Some(Download { stream, trace, .. }) if trace.text.is_empty() => {
                PollFd::new(stream, PollFlags::IN)
            }
            Some(Download { stream, .. }) => PollFd::new(stream, PollFlags::IN | PollFlags::OUT),
        }
    }

    pub(crate) fn serve(&mut self) {
        if self.download.is_none() {
            self.download = self.accept().ok();
        }
        self.download.take_if(Download::advance);
    }

    fn accept(&self) -> io::Result<Download> {
        let (mut stream, _) = self.listener.accept()?;
        let mut seconds = [0; 4];
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        stream.read_exact(&mut seconds)?;
        stream.set_nonblocking(true)?;
        let deadline = Instant::now() + Duration::from_secs(u32::from_le_bytes(seconds).into());
        let trace = Trace::new(tracker::now(), Recording::Spans);
        Ok(Download { stream, trace, phase: Phase::Recording, deadline })
    }
}

impl Drop for TimelineServer {
    fn drop(&mut self) {
        if let Some(download) = &mut self.download {
            download.end_recording();
            download.advance();
        }
        let _ = fs::remove_file(&self.path);
    }
}
