use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;

use crate::format::{CHECKSUM_BYTES, PREAMBLE_BYTES};
use crate::{Error, Header, Result};

/// A request has a time limit, so a large file is fetched in ranges.
const CHUNK_BYTES: u64 = 8 << 20;
const MAX_CONCURRENT_CHUNKS: usize = 4;

struct Download {
    chunks: BoxStream<'static, object_store::Result<Vec<u8>>>,
    chunk: std::io::Cursor<Vec<u8>>,
    runtime: Arc<Runtime>,
}

impl Download {
    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        loop {
            let count = std::io::Read::read(&mut self.chunk, bytes)?;
            bytes = &mut bytes[count..];
            if bytes.is_empty() {
                return Ok(());
            }
            let next = self.runtime.block_on(self.chunks.next());
            self.chunk = std::io::Cursor::new(next.ok_or(Error::Damaged("it is cut short"))??);
        }
    }
}

/// A checkpoint being read. Trust none of its parts before [`finish`](Self::finish).
pub struct Reader {
    /// What it holds.
    pub header: Header,
    download: Download,
    checksum: crc32fast::Hasher,
}

impl Reader {
    pub(crate) fn open(runtime: Arc<Runtime>, objects: Arc<dyn ObjectStore>, path: Path) -> Result<Self> {
        let size = runtime.block_on(objects.head(&path))?.size;
        let fetch = move |start: u64| {
            let (objects, path) = (objects.clone(), path.clone());
            async move { objects.get_range(&path, start..size.min(start + CHUNK_BYTES)).await.map(Vec::from) }
        };
        let chunks = stream::iter((0..size).step_by(CHUNK_BYTES as usize))
            .map(fetch)
            .buffered(MAX_CONCURRENT_CHUNKS)
            .boxed();
        let mut download = Download { chunks, chunk: std::io::Cursor::default(), runtime };
        let mut preamble = [0; PREAMBLE_BYTES];
        download.fill(&mut preamble)?;
        let mut bytes = preamble.to_vec();
        bytes.resize(Header::extent(&preamble)?, 0);
        download.fill(&mut bytes[PREAMBLE_BYTES..])?;
        Ok(Self { header: Header::decode(&bytes, size)?, download, checksum: crc32fast::Hasher::new() })
    }

    /// Fills `bytes` with what comes next of the parts.
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        bytes.chunks_mut(CHUNK_BYTES as usize).try_for_each(|chunk| {
            self.download.fill(chunk)?;
            self.checksum.update(chunk);
            Ok(())
        })
    }

    /// Checks all that was read.
    pub fn finish(mut self) -> Result<()> {
        let mut expected = [0; CHECKSUM_BYTES];
        self.download.fill(&mut expected)?;
        if self.checksum.finalize() != u32::from_le_bytes(expected) {
            return Err(Error::Damaged("its checksum is wrong"));
        }
        Ok(())
    }
}
