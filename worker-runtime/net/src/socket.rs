//! Reads, writes and options on one socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::unix::AsyncFd;

const UNIX_BACKLOG: i32 = 1024;

/// A write to a closed socket must fail, and not raise SIGPIPE in the user's process.
#[cfg(target_os = "linux")]
const NO_SIGPIPE: SendFlags = SendFlags::NOSIGNAL;
/// On other systems socket2 sets `SO_NOSIGPIPE`.
#[cfg(not(target_os = "linux"))]
const NO_SIGPIPE: SendFlags = SendFlags::empty();

/// The error for the end of a stream.
pub fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")
}

/// Sends what a non-blocking socket has room for, perhaps nothing.
#[inline]
pub fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    zero_if_blocked(rustix::net::send(socket, bytes, NO_SIGPIPE).map_err(io::Error::from))
}

/// Reads what has arrived on a non-blocking socket, perhaps nothing. The end of the stream is an error.
#[inline]
pub fn receive(socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
    match (&*SockRef::from(&socket)).read(into) {
        Ok(0) => Err(closed()),
        outcome => zero_if_blocked(outcome),
    }
}

/// Sends a message that is short enough for any socket's buffer. A Unix socket can carry a `file` with it.
pub fn send_with_file(socket: impl AsFd, message: &[u8], file: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let sent = rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut ancillary, NO_SIGPIPE)?;
    if sent == message.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
}

/// As [`receive`], with the file that [`send_with_file`] has attached to these bytes.
pub fn receive_with_file(socket: impl AsFd, into: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(into)], &mut ancillary, RecvFlags::empty())
    });
    let count = match received.map(|message| message.bytes) {
        Ok(0) => return Err(closed()),
        outcome => zero_if_blocked(outcome.map_err(io::Error::from))?,
    };
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if let Some(file) = &file {
        rustix::io::fcntl_setfd(file, rustix::io::FdFlags::CLOEXEC)?;
    }
    Ok((count, file))
}

fn zero_if_blocked(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        outcome => outcome,
    }
}

/// The address of a Unix socket. On Linux it is abstract, so a pod needs no writable folder and no file is left.
pub fn unix_address(name: &str) -> io::Result<SockAddr> {
    let prefix = if cfg!(target_os = "linux") { "\0" } else { "/tmp/" };
    SockAddr::unix(format!("{prefix}{name}"))
}

/// Listens on a Unix socket.
pub fn listen_unix(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(address)?;
    socket.listen(UNIX_BACKLOG)?;
    Ok(socket)
}

/// Makes a TCP connection send each message at once, and fail within about 15 s of its other end vanishing.
pub fn keep_alive(socket: impl AsFd) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(6)).with_interval(Duration::from_secs(3));
    let socket = SockRef::from(&socket);
    socket.set_tcp_keepalive(&probes.with_retries(3))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(Duration::from_secs(15)))?;
    socket.set_tcp_nodelay(true)
}

/// Has the current tokio runtime watch a non-blocking socket of any family.
#[expect(unsafe_code, reason = "tokio cannot tell that a socket owns its descriptor")]
pub(crate) fn register(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` keeps its one descriptor open until it is dropped, and this crate never replaces the
    // socket inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
