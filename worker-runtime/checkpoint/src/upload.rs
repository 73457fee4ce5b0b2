//! Multipart uploads that can be cleaned up after their writer is killed.
//!
//! S3 and GCS keep, and bill, the parts of an unfinished upload until it is aborted by its id. So the
//! id is kept in a marker object for as long as the upload runs.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Error, MultipartId, MultipartUpload, ObjectStore, ObjectStoreExt, PutPayload, PutResult, Result,
    UploadPart,
};
use parking_lot::Mutex;

/// A store whose uploads have ids.
pub(crate) trait Bucket: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Bucket for T {}

#[derive(Debug)]
pub(crate) struct MarkedUpload {
    bucket: Arc<dyn Bucket>,
    path: Path,
    marker: Path,
    id: MultipartId,
    /// In the file's order. Parts finish in any order, and each fills its own place.
    parts: Arc<Mutex<Vec<Option<PartId>>>>,
}

impl MarkedUpload {
    pub(crate) async fn start(bucket: Arc<dyn Bucket>, path: Path, marker: Path) -> Result<Self> {
        let id = bucket.create_multipart(&path).await?;
        bucket.put(&marker, id.clone().into()).await?;
        Ok(Self { bucket, path, marker, id, parts: Arc::default() })
    }

    /// Aborts the upload of `path` that an earlier writer has left `marker` for.
    pub(crate) async fn abort_marked(bucket: &dyn Bucket, path: &Path, marker: &Path) -> Result<()> {
        let id = bucket.get(marker).await?.bytes().await?;
        abort(bucket, path, marker, &String::from_utf8_lossy(&id).into()).await
    }
}

async fn abort(bucket: &dyn Bucket, path: &Path, marker: &Path, id: &MultipartId) -> Result<()> {
    match bucket.abort_multipart(path, id).await {
        // The writer may have been killed between finishing the upload and deleting its marker.
        Ok(()) | Err(Error::NotFound { .. }) => bucket.delete(marker).await,
        Err(error) => Err(error),
    }
}

#[async_trait]
impl MultipartUpload for MarkedUpload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (bucket, path, id) = (self.bucket.clone(), self.path.clone(), self.id.clone());
        let parts = self.parts.clone();
        let index = parts.lock().len();
        parts.lock().push(None);
        Box::pin(async move {
            let part = bucket.put_part(&path, &id, index, data).await?;
            parts.lock()[index] = Some(part);
            Ok(())
        })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let parts: Option<Vec<_>> = self.parts.lock().iter().cloned().collect();
        let parts = parts.ok_or(Error::Generic { store: "upload", source: "a part is missing".into() })?;
        let result = self.bucket.complete_multipart(&self.path, &self.id, parts).await?;
        // The file is stored by now, and pruning removes a marker that stays.
        let _ = self.bucket.delete(&self.marker).await;
        Ok(result)
    }

    async fn abort(&mut self) -> Result<()> {
        abort(&*self.bucket, &self.path, &self.marker, &self.id).await
    }
}
