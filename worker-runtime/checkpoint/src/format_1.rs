//! Reads format 1, in which a checkpoint is one file. Numbers are little-endian, and checksums are CRC-32.
//!
//! ```text
//! "ROUNDEL\0" | version: u32 | header length: u32 | header: JSON | checksum so far: u32
//! the parts, back to back | checksum of the parts: u32
//! ```

use serde::Deserialize;

use crate::download::Download;
use crate::folder::Folder;
use crate::{Dtype, Error, Header, PartBuffers, Result, Tensor};

const MAGIC: &[u8; 8] = b"ROUNDEL\0";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;
/// Room for several million parts.
const MAX_HEADER_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    step: u64,
    training_milliseconds: u64,
    ranks: u64,
    parts: Vec<u64>,
}

/// A file whose header has been read.
pub(crate) struct Format1File {
    pub(crate) header: Header,
    /// A pickle, and then the bytes of each tensor.
    pub(crate) parts: Vec<Tensor>,
    name: String,
    parts_start: u64,
    bytes: u64,
}

impl Format1File {
    pub(crate) fn open(folder: &Folder, name: &str, bytes: u64) -> Result<Self> {
        let read_start = |length: usize| {
            let mut start = vec![0; length];
            folder.download(name, Some(0..bytes.min(length as u64))).fill(&mut start, |_| ()).map(|()| start)
        };
        let preamble = read_start(PREAMBLE_BYTES)?;
        let length = number(&preamble[12..]) as usize;
        if !preamble.starts_with(MAGIC) || length > MAX_HEADER_BYTES {
            return Err(Error::Damaged("it does not begin like a checkpoint".into()));
        }
        let start = read_start(PREAMBLE_BYTES + length + CHECKSUM_BYTES)?;
        let (checked, checksum) = start.split_at(PREAMBLE_BYTES + length);
        if crc32fast::hash(checked) != number(checksum) {
            return Err(Error::Damaged("the checksum of its header is wrong".into()));
        }
        let Fields { step, training_milliseconds, ranks, parts } = match number(&checked[8..]) {
            VERSION => serde_json::from_slice(&checked[PREAMBLE_BYTES..])
                .map_err(|_| Error::Damaged("its header cannot be read".into()))?,
            version => return Err(Error::Newer(version)),
        };
        let parts_start = start.len() as u64;
        let expected = parts.iter().copied().fold(parts_start + CHECKSUM_BYTES as u64, u64::saturating_add);
        if expected != bytes || parts.is_empty() {
            return Err(Error::Damaged("it is not as long as its header says".into()));
        }
        let as_tensor = |(index, length): (usize, u64)| Tensor {
            name: index.to_string(),
            dtype: Dtype::U8,
            shape: vec![length],
            shard: None,
        };
        let parts = parts.into_iter().enumerate().map(as_tensor).collect();
        Ok(Self {
            header: Header { step, training_milliseconds, ranks },
            parts,
            name: name.into(),
            parts_start,
            bytes,
        })
    }

    /// Checks the parts, and fills `buffers` with them if there are any.
    pub(crate) fn read(&self, folder: &Folder, mut buffers: Option<&mut dyn PartBuffers>) -> Result<()> {
        let mut download = folder.download(&self.name, Some(self.parts_start..self.bytes));
        let mut checksum = crc32fast::Hasher::new();
        for (index, part) in self.parts.iter().enumerate() {
            let update = |bytes: &[u8]| checksum.update(bytes);
            match &mut buffers {
                Some(buffers) => download.fill(buffers.buffer(index, part.bytes() as usize)?, update)?,
                None => download.pass(part.bytes(), update)?,
            }
        }
        if checksum.finalize() != read_number(&mut download)? {
            return Err(Error::Damaged("its checksum is wrong".into()));
        }
        Ok(())
    }
}

fn read_number(download: &mut Download) -> Result<u32> {
    let mut bytes = [0; CHECKSUM_BYTES];
    download.fill(&mut bytes, |_| ()).map(|()| u32::from_le_bytes(bytes))
}

fn number(bytes: &[u8]) -> u32 {
    bytes.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes))
}
