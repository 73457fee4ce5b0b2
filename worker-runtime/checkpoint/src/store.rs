//! Where checkpoints lie: `<location>/<run>/step-<number>.ckpt`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt, ObjectStoreScheme, RetryConfig};
use tokio::runtime::Runtime;
use url::Url;

use crate::upload::{Bucket, MarkedUpload};
use crate::{Error, Header, Reader, Result, Writer};

/// The caller tries again later, and should hear of a failure soon.
const MAX_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(40);
const LEASE_FILE: &str = "lease";
const MARKER_SUFFIX: &str = ".upload";

/// A checkpoint, as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its step.
    pub step: u64,
    /// When it was written, in milliseconds since 1970.
    pub written: i64,
}

/// A folder of runs.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    runtime: Arc<Runtime>,
    root: Path,
    leftovers: Leftovers,
}

/// What a writer that is killed leaves behind.
#[derive(Clone)]
enum Leftovers {
    /// A file `<name>#<number>` under this folder, which no listing shows.
    Files(PathBuf),
    /// The parts of an upload, and its marker.
    Uploads(Arc<dyn Bucket>),
    /// Blocks that the store deletes by itself.
    Expiring,
}

impl Store {
    /// `location` is a path or a URL. Credentials come from the environment.
    pub fn open(location: &str) -> Result<Self> {
        let unusable =
            |cause: &dyn std::fmt::Display| Error::Unavailable(format!("not a usable location: {cause}"));
        let url = match Url::parse(location) {
            Ok(url) => url,
            Err(error) if location.contains("://") => return Err(unusable(&error)),
            Err(_) => {
                Url::from_file_path(std::path::absolute(location)?).map_err(|()| unusable(&location))?
            }
        };
        // Parsing again resolves any ".." of a relative path.
        let url = Url::parse(url.as_str()).map_err(|error| unusable(&error))?;
        let (scheme, root) = ObjectStoreScheme::parse(&url).map_err(|error| unusable(&error))?;
        #[allow(deprecated, reason = "the other provider would put a second crypto library in the wheel")]
        let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
        let retry =
            RetryConfig { max_retries: MAX_RETRIES, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
        let in_bucket =
            |bucket: Arc<dyn Bucket>| (bucket.clone() as Arc<dyn ObjectStore>, Leftovers::Uploads(bucket));
        let (objects, leftovers): (Arc<dyn ObjectStore>, _) = match scheme {
            ObjectStoreScheme::Local => {
                let folder = url.to_file_path().map_err(|()| unusable(&location))?;
                (Arc::new(LocalFileSystem::new().with_fsync(true)), Leftovers::Files(folder))
            }
            ObjectStoreScheme::AmazonS3 => in_bucket(Arc::new(
                AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry).build()?,
            )),
            ObjectStoreScheme::GoogleCloudStorage => in_bucket(Arc::new(
                GoogleCloudStorageBuilder::from_env().with_url(url.as_str()).with_retry(retry).build()?,
            )),
            ObjectStoreScheme::MicrosoftAzure => {
                let container =
                    MicrosoftAzureBuilder::from_env().with_url(url.as_str()).with_retry(retry).build()?;
                (Arc::new(container), Leftovers::Expiring)
            }
            _ => return Err(unusable(&"use a path, or an s3://, gs:// or az:// URL")),
        };
        let runtime = Arc::new(tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        Ok(Self { objects, runtime, root, leftovers })
    }

    fn run_path(&self, run: &str) -> Path {
        self.root.clone().join(run)
    }

    fn path(&self, run: &str, step: u64) -> Path {
        self.run_path(run).join(file_name(step))
    }

    /// Writes and deletes a small file, as saving will.
    pub fn check_access(&self, run: &str) -> Result<()> {
        let probe = self.run_path(run).join("access-check");
        self.runtime.block_on(async {
            self.objects.put(&probe, "roundel".into()).await?;
            Ok(self.objects.delete(&probe).await?)
        })
    }

    /// The text by which a run's writer holds it, if there is one.
    pub fn read_lease(&self, run: &str) -> Result<Option<String>> {
        let path = self.run_path(run).join(LEASE_FILE);
        match self.runtime.block_on(async { self.objects.get(&path).await?.bytes().await }) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Replaces that text, or with `None` removes it.
    pub fn write_lease(&self, run: &str, text: Option<String>) -> Result<()> {
        let path = self.run_path(run).join(LEASE_FILE);
        match text {
            Some(text) => self.runtime.block_on(self.objects.put(&path, text.into())).map(drop)?,
            None => self.runtime.block_on(self.objects.delete(&path))?,
        }
        Ok(())
    }

    /// The names of all runs.
    pub fn runs(&self) -> Result<Vec<String>> {
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.root)))?;
        Ok(listing.common_prefixes.iter().filter_map(|run| run.filename().map(String::from)).collect())
    }

    /// A run's checkpoints, the latest first. The order is by step and not by time, so that a
    /// dropped worker which goes on saving cannot set the job back.
    pub fn list(&self, run: &str) -> Result<Vec<Entry>> {
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.run_path(run))))?;
        let entries = listing.objects.iter().filter_map(|object| {
            let step = step_of(object.location.filename()?)?;
            Some(Entry { step, written: object.last_modified.timestamp_millis() })
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.step));
        Ok(entries)
    }

    /// Begins a checkpoint, which replaces any of the same step once it is finished.
    pub fn write(&self, run: &str, header: &Header) -> Result<Writer> {
        let path = self.path(run, header.step);
        let upload: Box<dyn MultipartUpload> = match &self.leftovers {
            Leftovers::Files(folder) => {
                remove_unfinished_files(&folder.join(run), header.step);
                self.runtime.block_on(self.objects.put_multipart(&path))?
            }
            Leftovers::Uploads(bucket) => self.runtime.block_on(async {
                self.abort_unfinished_uploads(&**bucket, run, header.step).await?;
                let marker = self.run_path(run).join(file_name(header.step) + MARKER_SUFFIX);
                MarkedUpload::start(bucket.clone(), path, marker).await.map(Box::new)
            })?,
            Leftovers::Expiring => self.runtime.block_on(self.objects.put_multipart(&path))?,
        };
        Writer::start(self.runtime.clone(), upload, header)
    }

    /// Opens a checkpoint.
    pub fn read(&self, run: &str, step: u64) -> Result<Reader> {
        Reader::open(self.runtime.clone(), self.objects.clone(), self.path(run, step))
    }

    /// Keeps `keep` checkpoints up to `step`. Later ones may be damaged, so they do not count.
    pub fn prune(&self, run: &str, step: u64, keep: usize) -> Result<()> {
        for entry in self.list(run)?.iter().filter(|entry| entry.step <= step).skip(keep) {
            match self.runtime.block_on(self.objects.delete(&self.path(run, entry.step))) {
                Err(object_store::Error::NotFound { .. }) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Uploads of later steps are left alone, since this writer may be a dropped worker that goes on saving.
    async fn abort_unfinished_uploads(
        &self,
        bucket: &dyn Bucket,
        run: &str,
        up_to_step: u64,
    ) -> object_store::Result<()> {
        for object in bucket.list_with_delimiter(Some(&self.run_path(run))).await?.objects {
            let step = object.location.filename().and_then(|name| step_of(name.strip_suffix(MARKER_SUFFIX)?));
            if let Some(step) = step.filter(|step| *step <= up_to_step) {
                // Rights to abort may be missing, which must not stop a checkpoint.
                let _ = MarkedUpload::abort_marked(bucket, &self.path(run, step), &object.location).await;
            }
        }
        Ok(())
    }
}

fn remove_unfinished_files(run_folder: &std::path::Path, before_step: u64) {
    for file in run_folder.read_dir().into_iter().flatten().flatten() {
        let step = file.file_name().to_str().and_then(|name| step_of(name.split_once('#')?.0));
        if step.is_some_and(|step| step < before_step) {
            let _ = std::fs::remove_file(file.path());
        }
    }
}

fn file_name(step: u64) -> String {
    format!("step-{step:012}.ckpt")
}

fn step_of(name: &str) -> Option<u64> {
    let step = name.strip_prefix("step-")?.strip_suffix(".ckpt")?.parse().ok()?;
    (name == file_name(step)).then_some(step)
}
