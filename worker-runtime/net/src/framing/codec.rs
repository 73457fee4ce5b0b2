//! Turns messages into lines and back. It does no I/O.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) const DELIMITER: u8 = b'\n';

/// The message's line, with its end.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(DELIMITER);
    Ok(line)
}

pub(super) fn too_long() -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, "a message is too long")
}

/// Finds messages in bytes that arrive in pieces.
#[derive(Debug, Default)]
pub struct Decoder {
    pub(super) buffer: Vec<u8>,
    /// Where the next line starts.
    start: usize,
    /// How many bytes of the next line are known to hold no delimiter.
    scanned: usize,
}

impl Decoder {
    /// Adds bytes that have arrived.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next message, if all of it has arrived. One of over `max_bytes` fails with
    /// [`io::ErrorKind::QuotaExceeded`], as soon as that many have arrived.
    pub fn decode<Message: DeserializeOwned>(&mut self, max_bytes: usize) -> io::Result<Option<Message>> {
        if self.scan() > max_bytes {
            return Err(too_long());
        }
        self.take_scanned()
    }

    /// The length of the next line, as far as it has arrived.
    pub(super) fn scan(&mut self) -> usize {
        let unscanned = &self.buffer[self.start + self.scanned..];
        self.scanned += unscanned.iter().position(|byte| *byte == DELIMITER).unwrap_or(unscanned.len());
        self.scanned
    }

    /// Parses the line that [`scan`](Self::scan) has just measured, if it is complete.
    pub(super) fn take_scanned<Message: DeserializeOwned>(&mut self) -> io::Result<Option<Message>> {
        let end = self.start + self.scanned;
        if end == self.buffer.len() {
            return Ok(None);
        }
        let message = serde_json::from_slice(&self.buffer[self.start..end]);
        self.start = end + 1;
        self.scanned = 0;
        // A new buffer, so that an idle connection does not keep the memory of its longest message.
        if self.start * 2 >= self.buffer.len() {
            self.buffer = self.buffer.split_off(self.start);
            self.start = 0;
        }
        Ok(Some(message?))
    }
}
