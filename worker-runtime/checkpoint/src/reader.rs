use futures::stream::{self, BoxStream, StreamExt};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::format::{CHECKSUM_BYTES, PREAMBLE_BYTES};
use crate::{Error, Header, Result, Store};

/// A request has a time limit, so a large file is fetched in ranges.
const CHUNK: u64 = 8 << 20;
const CHUNKS_AT_ONCE: usize = 4;

struct Download {
    chunks: BoxStream<'static, object_store::Result<Vec<u8>>>,
    chunk: std::io::Cursor<Vec<u8>>,
    store: Store,
}

impl Download {
    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        loop {
            let count = std::io::Read::read(&mut self.chunk, bytes)?;
            bytes = &mut bytes[count..];
            if bytes.is_empty() {
                return Ok(());
            }
            let next = self.store.runtime.block_on(self.chunks.next());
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
    pub(crate) fn open(store: Store, path: Path) -> Result<Self> {
        let size = store.runtime.block_on(store.objects.head(&path))?.size;
        let objects = store.objects.clone();
        let fetch = move |start: u64| {
            let (objects, path) = (objects.clone(), path.clone());
            async move { objects.get_range(&path, start..size.min(start + CHUNK)).await.map(Vec::from) }
        };
        let chunks =
            stream::iter((0..size).step_by(CHUNK as usize)).map(fetch).buffered(CHUNKS_AT_ONCE).boxed();
        let mut download = Download { chunks, chunk: std::io::Cursor::default(), store };
        let mut preamble = [0; PREAMBLE_BYTES];
        download.fill(&mut preamble)?;
        let mut bytes = preamble.to_vec();
        bytes.resize(Header::extent(&preamble)?, 0);
        download.fill(&mut bytes[PREAMBLE_BYTES..])?;
        Ok(Self { header: Header::decode(&bytes, size)?, download, checksum: crc32fast::Hasher::new() })
    }

    /// Fills `bytes` with what comes next of the parts.
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        bytes.chunks_mut(CHUNK as usize).try_for_each(|chunk| {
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
