use std::sync::Arc;

use object_store::{MultipartUpload, WriteMultipart};
use tokio::runtime::Runtime;

use crate::{Error, Header, Result};

const MIN_CHUNK_BYTES: usize = 8 << 20;
/// S3 takes 10,000.
const MAX_CHUNKS: u64 = 9000;
const MAX_CONCURRENT_CHUNKS: usize = 4;

/// A checkpoint on its way to the store. If it is dropped, nothing appears.
pub struct Writer {
    runtime: Arc<Runtime>,
    upload: Option<WriteMultipart>,
    checksum: crc32fast::Hasher,
    missing: u64,
}

impl Writer {
    pub(crate) fn start(
        runtime: Arc<Runtime>,
        upload: Box<dyn MultipartUpload>,
        header: &Header,
    ) -> Result<Self> {
        let (encoded, missing) = (header.encode()?, header.payload_bytes());
        let chunk = MIN_CHUNK_BYTES.max((missing / MAX_CHUNKS) as usize);
        let upload = Some(WriteMultipart::new_with_chunk_size(upload, chunk));
        let mut writer = Self { runtime, upload, checksum: crc32fast::Hasher::new(), missing };
        writer.send(&encoded)?;
        Ok(writer)
    }

    /// Appends to the parts. Only a few chunks are held at a time, however long `bytes` is.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.missing = self.missing.wrapping_sub(bytes.len() as u64);
        bytes.chunks(MIN_CHUNK_BYTES).try_for_each(|chunk| {
            self.checksum.update(chunk);
            self.send(chunk)
        })
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(upload) = &mut self.upload else { return Ok(()) };
        self.runtime.block_on(async {
            upload.wait_for_capacity(MAX_CONCURRENT_CHUNKS).await?;
            upload.write(bytes);
            Ok(())
        })
    }

    /// Makes the checkpoint appear.
    pub fn finish(mut self) -> Result<()> {
        if self.missing != 0 {
            return Err(Error::Damaged("its parts are not as long as its header says"));
        }
        self.send(&self.checksum.clone().finalize().to_le_bytes())?;
        if let Some(upload) = self.upload.take() {
            self.runtime.block_on(upload.finish())?;
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(upload) = self.upload.take() {
            let _ = self.runtime.block_on(upload.abort());
        }
    }
}
