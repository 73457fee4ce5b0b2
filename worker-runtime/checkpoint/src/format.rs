//! The bytes of a checkpoint. Numbers are little-endian, and checksums are CRC-32.
//!
//! ```text
//! "ROUNDEL\0" | version: u32 | header length: u32 | header: JSON | checksum so far: u32
//! the parts, back to back | checksum of the parts: u32
//! ```
//!
//! The first line keeps its form in every version, which tells a newer file from a damaged one.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"ROUNDEL\0";
const VERSION: u32 = 1;
pub(crate) const PREAMBLE_BYTES: usize = 16;
pub(crate) const CHECKSUM_BYTES: usize = 4;
/// Room for several million parts.
const MAX_HEADER_BYTES: usize = 64 << 20;

/// What is known of a checkpoint without reading its parts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    /// The training steps that led to it.
    pub step: u64,
    /// How long those steps took.
    pub training_milliseconds: u64,
    /// How many ranks the job had.
    pub ranks: u64,
    /// The length of each part.
    pub parts: Vec<u64>,
}

impl Header {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let text = serde_json::to_vec(self).map_err(std::io::Error::from)?;
        if text.len() > MAX_HEADER_BYTES {
            return Err(Error::Unavailable(format!("{} tensors are too many", self.parts.len())));
        }
        let mut bytes =
            [MAGIC, &VERSION.to_le_bytes()[..], &(text.len() as u32).to_le_bytes(), &text].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Ok(bytes)
    }

    /// How many bytes, the preamble included, come before the parts.
    pub(crate) fn extent(preamble: &[u8; PREAMBLE_BYTES]) -> Result<usize> {
        let length = number(&preamble[12..]) as usize;
        if !preamble.starts_with(MAGIC) || length > MAX_HEADER_BYTES {
            return Err(Error::Damaged("it does not begin like a checkpoint"));
        }
        Ok(PREAMBLE_BYTES + length + CHECKSUM_BYTES)
    }

    pub(crate) fn decode(bytes: &[u8], file_size: u64) -> Result<Self> {
        let (checked, checksum) = bytes.split_at(bytes.len() - CHECKSUM_BYTES);
        if crc32fast::hash(checked) != number(checksum) {
            return Err(Error::Damaged("the checksum of its header is wrong"));
        }
        let header: Self = match number(&checked[8..]) {
            VERSION => serde_json::from_slice(&checked[PREAMBLE_BYTES..])
                .map_err(|_| Error::Damaged("its header cannot be read"))?,
            version => return Err(Error::Newer(version)),
        };
        if header.payload_bytes().saturating_add((bytes.len() + CHECKSUM_BYTES) as u64) != file_size {
            return Err(Error::Damaged("it is not as long as its header says"));
        }
        Ok(header)
    }

    pub(crate) fn payload_bytes(&self) -> u64 {
        self.parts.iter().fold(0, |sum, length| sum.saturating_add(*length))
    }
}

fn number(bytes: &[u8]) -> u32 {
    bytes.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes))
}
