//! The connection between a rank's monitor and rank 0's, and what they say on it. It never blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use roundel_engine::tracker::{Batch, OpKey, RankStatus, Time};

const PREFIX_BYTES: usize = 4;
pub(crate) const LONGEST_MESSAGE: usize = 32 << 20;
/// With this much unsent, a line takes nothing that can wait.
const CONGESTED_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Up {
    Greeting {
        rank: usize,
        proof: Vec<u8>,
    },
    Ping {
        sent: Time,
        wants_call: bool,
    },
    Answer {
        call: u64,
        status: RankStatus,
    },
    /// `offset` takes the spans' times to rank 0's clock.
    Spans {
        batch: Batch,
        offset: i64,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Down {
    Pong { sent: Time, received: Time },
    Call { number: u64, recording: bool, asked: Vec<OpKey> },
    PrintStacks(String),
    Stop(String),
}

pub(crate) struct Line {
    stream: TcpStream,
    unread: Vec<u8>,
    unsent: Vec<u8>,
}

impl Line {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, unread: Vec::new(), unsent: Vec::new() })
    }

    pub(crate) fn dial(address: SocketAddr) -> io::Result<Self> {
        let line = Self::new(Socket::new(Domain::for_address(address), Type::STREAM, None)?.into())?;
        match socket2::SockRef::from(&line.stream).connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) => {
                Err(error)
            }
            _ => Ok(line),
        }
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.unsent.len() > CONGESTED_BYTES
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// A broken line shows when it is next read.
    pub(crate) fn send(&mut self, message: &impl Serialize) {
        if let Ok(bytes) = postcard::to_stdvec(message) {
            self.unsent.extend((bytes.len() as u32).to_le_bytes());
            self.unsent.extend(bytes);
        }
        let _ = write_some(&self.stream, &mut self.unsent);
    }

    /// Moves what can be moved, and gives the messages that are whole. It fails only after the last of them.
    pub(crate) fn exchange<Message: DeserializeOwned>(&mut self, longest: usize) -> io::Result<Vec<Message>> {
        let _ = write_some(&self.stream, &mut self.unsent);
        let room = longest.min(CONGESTED_BYTES) as u64;
        let ending = match (&self.stream).take(room).read_to_end(&mut self.unread) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        };
        let (mut messages, mut rest) = (Vec::new(), &self.unread[..]);
        while let Some((prefix, after)) = rest.split_first_chunk::<PREFIX_BYTES>() {
            let length = u32::from_le_bytes(*prefix) as usize;
            if length > longest {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((bytes, after)) = after.split_at_checked(length) else { break };
            messages.push(postcard::from_bytes(bytes).map_err(io::Error::other)?);
            rest = after;
        }
        self.unread.drain(..self.unread.len() - rest.len());
        if messages.is_empty() { ending.map(|()| messages) } else { Ok(messages) }
    }

    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        let writing = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.stream, PollFlags::IN | writing)
    }
}

/// A forked child may hold the socket too.
impl Drop for Line {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::NotConnected)
}

pub(crate) fn write_some(mut stream: impl Write, unsent: &mut Vec<u8>) -> io::Result<()> {
    if !unsent.is_empty() {
        match stream.write(unsent) {
            Ok(count) => drop(unsent.drain(..count)),
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Sleeps until one of `watched` is ready, and says which are.
pub(crate) fn sleep(mut watched: Vec<PollFd<'_>>, timeout: Option<Duration>) -> Vec<bool> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = rustix::event::poll(&mut watched, timeout.as_ref());
    watched.iter().map(|each| !each.revents().is_empty()).collect()
}
