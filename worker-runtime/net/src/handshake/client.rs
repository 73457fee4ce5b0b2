//! The handshake's connecting end, in steps that do not block.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use socket2::{SockAddr, Socket, Type};
use tokio::io::Interest;

use super::messages::{Authenticated, CHALLENGE_BYTES, Key, MARKER, TAG_BYTES, Transcript};
use crate::socket;

/// For reaching the server's machine. The handshake has no timeout, since the server may be slow to start.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// Why a [`Connector`] failed.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The server was reached, and closed the connection. It may be busy, or about to stop.
    #[error("it closed the connection")]
    Closed,
    /// The server speaks this handshake, but has another key or another id.
    #[error("what answered does not hold this job's key")]
    WrongKey,
    /// Another program has the port.
    #[error("something that is not this job answered")]
    WrongProtocol,
    /// The server was not reached, or this machine refused something.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    Connecting { since: Instant },
    AwaitingChallenge,
    AwaitingConfirmation,
}

/// A connection that is being opened and authenticated.
pub struct Connector {
    socket: Socket,
    client: u64,
    server: u64,
    step: Step,
    transcript: Transcript,
    /// What has arrived of the awaited message.
    received: Vec<u8>,
}

/// What [`Connector::advance`] has come to.
pub enum Progress {
    /// Advance it again once [`Connector::poll_fd`] is ready.
    Pending(Box<Connector>),
    /// The server has proved that it holds the key.
    Done(Box<Authenticated>),
}

impl Connector {
    /// Starts to connect as `client`, to the server whose id is `server`.
    pub fn start(address: &SockAddr, key: &Key, client: u64, server: u64) -> io::Result<Box<Self>> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        match socket.connect(address) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
            _ => {}
        }
        Ok(Box::new(Self {
            socket,
            client,
            server,
            step: Step::Connecting { since: Instant::now() },
            transcript: Transcript::new(key, server),
            received: Vec::new(),
        }))
    }

    /// Whether the server's machine has been reached.
    pub fn is_connected(&self) -> bool {
        !matches!(self.step, Step::Connecting { .. })
    }

    /// What the next step waits for.
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.is_connected() { PollFlags::IN } else { PollFlags::OUT })
    }

    /// Takes the steps that need no waiting. It reads nothing past the handshake.
    pub fn advance(mut self: Box<Self>) -> Result<Progress, ConnectError> {
        loop {
            match self.step {
                Step::Connecting { since } => {
                    if !self.has_connected(since)? {
                        return Ok(Progress::Pending(self));
                    }
                    self.step = Step::AwaitingChallenge;
                }
                Step::AwaitingChallenge => {
                    let challenge = self.receive(CHALLENGE_BYTES)?;
                    let arrived = challenge.as_ref().unwrap_or(&self.received);
                    if arrived.iter().zip(MARKER).any(|(byte, expected)| byte != expected) {
                        return Err(ConnectError::WrongProtocol);
                    }
                    let Some(challenge) = challenge else { return Ok(Progress::Pending(self)) };
                    self.transcript.check_challenge(&challenge).ok_or(ConnectError::WrongKey)?;
                    socket::send_with_file(&self.socket, &self.transcript.response(self.client)?, None)?;
                    self.step = Step::AwaitingConfirmation;
                }
                Step::AwaitingConfirmation => {
                    let Some(confirmation) = self.receive(TAG_BYTES)? else {
                        return Ok(Progress::Pending(self));
                    };
                    self.transcript.check_confirmation(&confirmation).ok_or(ConnectError::WrongKey)?;
                    let connection = self.transcript.finish_as_client(self.socket, self.server);
                    return Ok(Progress::Done(Box::new(connection)));
                }
            }
        }
    }

    /// Takes all the steps, on tokio. The caller sets the timeout.
    pub async fn finish(mut self: Box<Self>) -> Result<Authenticated, ConnectError> {
        loop {
            self = match self.advance()? {
                Progress::Pending(connector) => connector,
                Progress::Done(connection) => return Ok(*connection),
            };
            let interest = if self.is_connected() { Interest::READABLE } else { Interest::WRITABLE };
            socket::register(self.socket.try_clone()?)?.ready(interest).await?.retain_ready();
        }
    }

    fn has_connected(&self, since: Instant) -> io::Result<bool> {
        if let Some(error) = self.socket.take_error()? {
            return Err(error);
        }
        match self.socket.peer_addr() {
            Ok(_) => Ok(true),
            Err(_) if since.elapsed() > CONNECT_TIMEOUT => Err(ErrorKind::TimedOut.into()),
            Err(_) => Ok(false),
        }
    }

    /// The awaited message, once all `length` bytes of it have arrived.
    fn receive(&mut self, length: usize) -> io::Result<Option<Vec<u8>>> {
        let mut missing = vec![0; length - self.received.len()];
        let count = socket::receive(&self.socket, &mut missing)?;
        self.received.extend(&missing[..count]);
        Ok((self.received.len() == length).then(|| std::mem::take(&mut self.received)))
    }
}
