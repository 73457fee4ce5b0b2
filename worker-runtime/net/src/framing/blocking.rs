//! Messages on a stream that blocks. Nothing is read past the end of a message.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::{DELIMITER, encode, too_long};
use crate::socket::closed;

/// The digits of any 64-bit number.
const MAX_LENGTH_DIGITS: usize = 20;

/// Writes a message. It does not flush.
pub fn write(mut output: impl Write, message: &impl Serialize) -> io::Result<()> {
    output.write_all(&encode(message)?)
}

/// Waits for a message of up to `max_bytes`. A longer one fails with [`io::ErrorKind::QuotaExceeded`], and
/// the end of the stream with [`io::ErrorKind::UnexpectedEof`].
pub fn read<Message: DeserializeOwned>(input: impl BufRead, max_bytes: usize) -> io::Result<Message> {
    let mut line = Vec::new();
    input.take((max_bytes as u64).saturating_add(1)).read_until(DELIMITER, &mut line)?;
    match line.strip_suffix(&[DELIMITER]) {
        Some(message) => Ok(serde_json::from_slice(message)?),
        None if line.len() > max_bytes => Err(too_long()),
        None => Err(closed()),
    }
}

/// Writes the number of `bytes` as a message, and then the bytes. It does not flush.
pub fn write_bytes(mut output: impl Write, bytes: &[u8]) -> io::Result<()> {
    write(&mut output, &bytes.len())?;
    output.write_all(bytes)
}

/// Waits for what [`write_bytes`] wrote, and fails as [`read`] does. Memory is taken only as bytes arrive.
pub fn read_bytes(mut input: impl BufRead, max_bytes: usize) -> io::Result<Vec<u8>> {
    let length: usize = read(&mut input, MAX_LENGTH_DIGITS)?;
    if length > max_bytes {
        return Err(too_long());
    }
    let mut bytes = Vec::new();
    input.take(length as u64).read_to_end(&mut bytes)?;
    if bytes.len() == length { Ok(bytes) } else { Err(closed()) }
}
