//! Where checkpoints lie: a folder for each run, on a volume or in an object store.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreScheme, RetryConfig};
use url::Url;

use crate::folder::{Folder, Leftovers};
use crate::upload::Bucket;
use crate::{Entry, Error, Result, reader};

/// The caller tries again later, and should hear of a failure soon.
const MAX_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(40);
/// Shorter than the time between a lease's renewals, which would keep a save's threads alive by turns.
const IDLE_THREAD_TIMEOUT: Duration = Duration::from_millis(100);
const LEASE_FILE: &str = "lease";
const PROBE_FILE: &str = "access-check";

/// A folder of runs.
#[derive(Clone)]
pub struct Store {
    pub(crate) root: Folder,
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
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("roundel-store")
            .thread_keep_alive(IDLE_THREAD_TIMEOUT)
            .build()?;
        Ok(Self { root: Folder { objects, runtime: Arc::new(runtime), path: root, leftovers } })
    }

    /// Writes and deletes a small file, as saving will.
    pub fn check_access(&self, run: &str) -> Result<()> {
        let folder = self.root.child(run);
        folder.write(PROBE_FILE, "roundel".into())?;
        folder.delete([PROBE_FILE])
    }

    /// The text by which a run's writer holds it, if there is one.
    pub fn read_lease(&self, run: &str) -> Result<Option<String>> {
        Ok(self.root.child(run).read(LEASE_FILE)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Replaces that text, or with `None` removes it.
    pub fn write_lease(&self, run: &str, text: Option<String>) -> Result<()> {
        match text {
            Some(text) => self.root.child(run).write(LEASE_FILE, text.into()),
            None => self.root.child(run).delete([LEASE_FILE]),
        }
    }

    /// The names of all runs.
    pub fn runs(&self) -> Result<Vec<String>> {
        self.root.subfolders()
    }

    /// A run's checkpoints, the latest first.
    pub fn list(&self, run: &str) -> Result<Vec<Entry>> {
        reader::list(&self.root.child(run))
    }
}
