//! Streams ranges of a file from the store.

use std::ops::Range;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;

use crate::{Error, Result};

/// A request has a time limit, so a large file is fetched in ranges.
const CHUNK_BYTES: u64 = 8 << 20;
const MAX_CONCURRENT_CHUNKS: usize = 4;

/// The bytes of some ranges, one after the other.
pub(crate) struct Download {
    name: String,
    chunks: BoxStream<'static, object_store::Result<Vec<u8>>>,
    chunk: Vec<u8>,
    /// How much of `chunk` has been passed on.
    used: usize,
    runtime: Arc<Runtime>,
}

impl Download {
    pub(crate) fn start(
        runtime: Arc<Runtime>,
        objects: Arc<dyn ObjectStore>,
        path: Path,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Self {
        let mut joined: Vec<Range<u64>> = Vec::new();
        for range in ranges {
            match joined.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => joined.push(range),
            }
        }
        let requests = joined.into_iter().flat_map(|Range { start, end }| {
            (start..end).step_by(CHUNK_BYTES as usize).map(move |start| start..end.min(start + CHUNK_BYTES))
        });
        let name = path.filename().unwrap_or_default().into();
        let fetch = move |range| {
            let (objects, path) = (objects.clone(), path.clone());
            async move { objects.get_range(&path, range).await.map(Vec::from) }
        };
        let chunks = stream::iter(requests).map(fetch).buffered(MAX_CONCURRENT_CHUNKS).boxed();
        Self { name, chunks, chunk: Vec::new(), used: 0, runtime }
    }

    /// Shows the next `length` bytes to `take`, in pieces.
    pub(crate) fn pass(&mut self, mut length: u64, mut take: impl FnMut(&[u8])) -> Result<()> {
        while length > 0 {
            if self.used == self.chunk.len() {
                self.chunk = match self.runtime.block_on(self.chunks.next()) {
                    None => return Err(Error::Damaged(format!("{} is cut short", self.name))),
                    Some(Err(object_store::Error::NotFound { .. })) => {
                        return Err(Error::missing(&self.name));
                    }
                    Some(chunk) => chunk?,
                };
                self.used = 0;
            }
            let count = length.min((self.chunk.len() - self.used) as u64) as usize;
            take(&self.chunk[self.used..][..count]);
            self.used += count;
            length -= count as u64;
        }
        Ok(())
    }

    /// Like [`pass`](Self::pass), and copies them to `target`.
    pub(crate) fn fill(&mut self, target: &mut [u8], mut take: impl FnMut(&[u8])) -> Result<()> {
        let mut filled = 0;
        self.pass(target.len() as u64, |bytes| {
            take(bytes);
            target[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        })
    }
}
