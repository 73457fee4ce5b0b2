//! The Unix socket between a training process and its agent.
//!
//! The agent binds each slot's port before any process starts, and hands the listener over here.
//! So a membership's addresses are known up front, and `init` needs no word from the operator.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use parking_lot::Mutex;
use roundel_membership::RankAssignment;
use roundel_net::{framing, socket};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

/// Holds `<name of the agent's socket>:<this process's secret>`.
pub const TOKEN_VARIABLE: &str = "ROUNDEL_AGENT_TOKEN";

const MAX_MESSAGE_BYTES: usize = 16 << 20;
const MAX_SECRET_BYTES: usize = 64;
/// How long the agent waits for a process to present its secret, or to take a message.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(10);

fn address(name: &str) -> io::Result<SockAddr> {
    socket::unix_address(&format!("roundel-agent-{name}"))
}

/// Opens an agent's socket.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    socket::listen_unix(&address(name)?).map(UnixListener::from)
}

/// Either end of the connection. One thread may receive while others send.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    /// The system splits a long message, and another thread's must not get between the parts.
    send_lock: Mutex<()>,
}

impl Channel {
    fn new(stream: UnixStream) -> Self {
        Self { stream, send_lock: Mutex::default() }
    }

    /// Presents the value of [`TOKEN_VARIABLE`] to its agent, and returns the slot's listener too.
    /// The first message is a [`RankAssignment`].
    pub fn join(token: &str) -> io::Result<(Self, TcpListener)> {
        let (name, secret) = token.split_once(':').ok_or(ErrorKind::InvalidInput)?;
        let stream = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        stream.connect(&address(name)?)?;
        let channel = Self::new(stream.into());
        channel.send(&secret)?;
        match socket::receive_with_file(&channel.stream, &mut [0]) {
            Ok((_, Some(listener))) => Ok((channel, listener.into())),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::other("this slot is taken by another process, or has ended")),
        }
    }

    /// The agent's side of [`join`](Self::join). Gives the secret that the process presents.
    pub fn accept(stream: UnixStream) -> io::Result<(Self, String)> {
        stream.set_read_timeout(Some(PROCESS_TIMEOUT))?;
        // The process says no more until it has its listener, so the buffer takes nothing but the secret.
        let secret = framing::read(BufReader::new(&stream), MAX_SECRET_BYTES)?;
        stream.set_read_timeout(None)?;
        // A frozen process reads nothing, and must not freeze its agent too.
        stream.set_write_timeout(Some(PROCESS_TIMEOUT))?;
        Ok((Self::new(stream), secret))
    }

    /// Gives the process its listener and its rank.
    pub fn send_assignment(&self, listener: &TcpListener, assignment: &RankAssignment) -> io::Result<()> {
        socket::send_with_file(&self.stream, &[0], Some(listener.as_fd()))?;
        self.send(assignment)
    }

    /// Sends one message.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let line = framing::encode(message)?;
        let _guard = self.send_lock.lock();
        (&self.stream).write_all(&line)
    }

    /// The receiving half. Take it only once.
    pub fn receiver(&self) -> io::Result<MessageReceiver> {
        Ok(MessageReceiver(BufReader::new(self.stream.try_clone()?)))
    }

    /// The process at the other end, where the system tells.
    pub fn peer(&self) -> Option<Pid> {
        #[cfg(target_os = "linux")]
        return rustix::net::sockopt::socket_peercred(&self.stream).ok().map(|peer| peer.pid);
        #[cfg(not(target_os = "linux"))]
        None
    }

    /// Whether neither side has closed it.
    pub fn is_open(&self) -> bool {
        self.poll(PollFlags::empty(), Some(&Timespec::default())) == Ok(0)
    }

    /// Whether the socket holds something for the receiver, which may be the end of the connection.
    pub fn is_readable(&self) -> bool {
        self.poll(PollFlags::IN, Some(&Timespec::default())) != Ok(0)
    }

    /// Waits until it [is readable](Self::is_readable), and takes nothing out.
    pub fn wait_until_readable(&self) -> io::Result<()> {
        Ok(self.poll(PollFlags::IN, None).map(drop)?)
    }

    fn poll(&self, wanted: PollFlags, timeout: Option<&Timespec>) -> rustix::io::Result<usize> {
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&self.stream, wanted)], timeout))
    }

    /// Ends the connection for both sides, whoever else has inherited it.
    pub fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The receiving half of a [`Channel`].
#[derive(Debug)]
pub struct MessageReceiver(BufReader<UnixStream>);

impl MessageReceiver {
    /// Waits for the next message. The end of the connection is an error.
    pub fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Message> {
        framing::read(&mut self.0, MAX_MESSAGE_BYTES)
    }

    /// Whether it has taken more out of the socket than the messages that it has returned.
    pub fn has_read_ahead(&self) -> bool {
        !self.0.buffer().is_empty()
    }
}
