//! Messages on an asynchronous stream, with a memory budget that several streams can share.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::codec::{Decoder, encode, too_long};

/// Small, since a server keeps this much for each of thousands of idle connections.
const MIN_READ_BYTES: usize = 512;

/// Memory that several streams share, for messages that are longer than each stream's own limit.
pub struct MemoryBudget {
    /// One permit for each free byte.
    pub bytes: Arc<Semaphore>,
    /// The longest message, however much memory is free.
    pub max_message_bytes: usize,
}

/// A message, and what it cost.
pub struct Received<Message> {
    /// The message.
    pub message: Message,
    /// The length of its line.
    pub length: usize,
    /// Its part of the [`MemoryBudget`]. Keep this for as long as the message.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Sends and receives messages.
pub struct MessageStream<Stream> {
    stream: Stream,
    decoder: Decoder,
    max_own_bytes: usize,
    budget: Option<MemoryBudget>,
    /// What the message that is arriving has taken from the budget so far.
    permit: Option<OwnedSemaphorePermit>,
}

impl<Stream: AsyncRead + AsyncWrite + Unpin> MessageStream<Stream> {
    /// A stream that receives messages of up to `max_bytes`.
    pub fn new(stream: Stream, max_bytes: usize) -> Self {
        Self { stream, decoder: Decoder::default(), max_own_bytes: max_bytes, budget: None, permit: None }
    }

    /// Allows longer messages, which take their excess from `budget`.
    pub fn set_budget(&mut self, budget: MemoryBudget) {
        self.budget = Some(budget);
    }

    /// Sends one message.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_encoded(&[&encode(message)?]).await
    }

    /// Sends one message that is encoded already. Its line is in parts, so that streams can share a part.
    pub async fn send_encoded(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| io::IoSlice::new(part)).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            match self.stream.write_vectored(unsent).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => io::IoSlice::advance_slices(&mut unsent, written),
            }
        }
        self.stream.flush().await
    }

    /// Waits for a message. One over a limit fails with [`io::ErrorKind::QuotaExceeded`]. Safe to cancel.
    pub async fn receive<Message: DeserializeOwned>(&mut self) -> io::Result<Received<Message>> {
        loop {
            let length = self.decoder.scan();
            self.charge_budget(length)?;
            if let Some(message) = self.decoder.take_scanned()? {
                return Ok(Received { message, length, permit: self.permit.take() });
            }
            self.decoder.buffer.reserve(MIN_READ_BYTES);
            if self.stream.read_buf(&mut self.decoder.buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
            }
        }
    }

    fn charge_budget(&mut self, length: usize) -> io::Result<()> {
        let charged = self.permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let excess = length.saturating_sub(self.max_own_bytes + charged);
        if excess == 0 {
            return Ok(());
        }
        let budget =
            self.budget.as_ref().filter(|budget| length <= budget.max_message_bytes).ok_or_else(too_long)?;
        let more = budget.bytes.clone().try_acquire_many_owned(excess as u32).map_err(|_| too_long())?;
        match &mut self.permit {
            Some(permit) => permit.merge(more),
            None => self.permit = Some(more),
        }
        Ok(())
    }
}
