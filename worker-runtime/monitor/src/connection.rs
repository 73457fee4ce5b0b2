//! An authenticated connection between a client and the coordinator. It never blocks.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Instant;

use roundel_net::framing::{self, Decoder};
use roundel_net::socket;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

/// Room for a full batch of spans with the longest names.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// With this much unsent, a connection takes nothing that can wait.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 16 << 10;
/// After this many reads the other connections get their turn.
const MAX_READS: usize = 64;

pub(crate) struct Connection {
    socket: Socket,
    decoder: Decoder,
    unsent: Vec<u8>,
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: Vec::new() }
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.unsent.len() > MAX_UNSENT_BYTES
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// A broken connection shows at the next [`exchange`](Self::exchange).
    pub(crate) fn send(&mut self, message: &impl Serialize) {
        if let Ok(line) = framing::encode(message) {
            self.unsent.extend(line);
        }
        let _ = send_some(&self.socket, &mut self.unsent);
    }

    /// Sends and receives what it can, and gives the messages that are complete. The end of the connection
    /// is an error only after the last of them.
    pub(crate) fn exchange<Message: DeserializeOwned>(&mut self) -> io::Result<Vec<Message>> {
        let _ = send_some(&self.socket, &mut self.unsent);
        let mut messages = Vec::new();
        let mut bytes = [0; READ_BYTES];
        for _ in 0..MAX_READS {
            match socket::receive(&self.socket, &mut bytes) {
                Err(error) if messages.is_empty() => return Err(error),
                Ok(0) | Err(_) => break,
                Ok(count) => self.decoder.extend(&bytes[..count]),
            }
            while let Some(message) = self.decoder.decode(MAX_MESSAGE_BYTES)? {
                messages.push(message);
            }
        }
        Ok(messages)
    }

    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        let writing = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | writing)
    }
}

impl Drop for Connection {
    /// A forked child may hold the socket too, and then closing it would not end the connection.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Sends what the socket has room for, and takes that out of `unsent`.
pub(crate) fn send_some(socket: impl AsFd, unsent: &mut Vec<u8>) -> io::Result<()> {
    if !unsent.is_empty() {
        let count = socket::send(socket, unsent)?;
        unsent.drain(..count);
    }
    Ok(())
}

/// Sleeps until one of `watched` is ready or `deadline` passes, and says which are ready.
pub(crate) fn wait(mut watched: Vec<PollFd<'_>>, deadline: Option<Instant>) -> Vec<bool> {
    let _ = roundel_net::poll(&mut watched, deadline.map(|at| at.saturating_duration_since(Instant::now())));
    watched.iter().map(|each| !each.revents().is_empty()).collect()
}
