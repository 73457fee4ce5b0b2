//! Streams one file to the store.

use std::sync::Arc;

use object_store::{MultipartUpload, PutResult, WriteMultipart};
use tokio::runtime::Runtime;

use crate::{Error, Result};

pub(crate) const MIN_CHUNK_BYTES: usize = 8 << 20;
/// S3 takes 10,000.
const MAX_CHUNKS: u64 = 9000;
const MAX_CONCURRENT_CHUNKS: usize = 4;

/// A file on its way to the store. If it is dropped, nothing appears.
pub(crate) struct FileWriter {
    runtime: Arc<Runtime>,
    upload: Option<WriteMultipart>,
}

impl FileWriter {
    /// `bytes` is how long the file will be.
    pub(crate) fn start(runtime: Arc<Runtime>, upload: Box<dyn MultipartUpload>, bytes: u64) -> Self {
        let chunk = MIN_CHUNK_BYTES.max((bytes / MAX_CHUNKS) as usize);
        Self { runtime, upload: Some(WriteMultipart::new_with_chunk_size(upload, chunk)) }
    }

    /// Only a few chunks are held at a time, however long `bytes` is.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(upload) = &mut self.upload else { return Ok(()) };
        self.runtime.block_on(async {
            for chunk in bytes.chunks(MIN_CHUNK_BYTES) {
                upload.wait_for_capacity(MAX_CONCURRENT_CHUNKS).await?;
                upload.write(chunk);
            }
            Ok(())
        })
    }

    /// Makes the file appear.
    pub(crate) fn finish(mut self) -> Result<PutResult> {
        let upload = self.upload.take().ok_or(Error::Unavailable("the upload has ended".into()))?;
        Ok(self.runtime.block_on(upload.finish())?)
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        if let Some(upload) = self.upload.take() {
            let _ = self.runtime.block_on(upload.abort());
        }
    }
}
