//! The files of one run. Each appears whole or not at all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use futures::{StreamExt, stream};
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;

use crate::download::Download;
use crate::file_name::FileName;
use crate::file_writer::FileWriter;
use crate::manifest::MAX_MANIFEST_BYTES;
use crate::upload::{Bucket, MarkedUpload};
use crate::{Error, Result};

const MARKER_SUFFIX: &str = ".upload";

/// What a writer that is killed leaves behind.
#[derive(Clone)]
pub(crate) enum Leftovers {
    /// A file `<name>#<number>` in this folder, which the store's listing does not show.
    Files(PathBuf),
    /// The parts of an upload, and its marker.
    Uploads(Arc<dyn Bucket>),
    /// Blocks that the store deletes by itself.
    Expiring,
}

/// What a listing says of a file. It changes when the file does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Version {
    pub(crate) bytes: u64,
    tag: Option<String>,
}

impl Version {
    /// Some stores quote an ETag in one answer and not in another.
    pub(crate) fn new(bytes: u64, tag: Option<&str>) -> Self {
        Self { bytes, tag: tag.map(|tag| tag.trim_matches('"').into()) }
    }
}

#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) files: BTreeMap<FileName, Version>,
    /// Files that are being written, or whose writer was killed, each with the name of what shows that.
    pub(crate) unfinished: Vec<(FileName, String)>,
}

impl Listing {
    pub(crate) fn has(&self, name: FileName, bytes: u64) -> bool {
        self.files.get(&name).is_some_and(|version| version.bytes == bytes)
    }
}

#[derive(Clone)]
pub(crate) struct Folder {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) path: Path,
    pub(crate) leftovers: Leftovers,
}

impl Folder {
    pub(crate) fn child(&self, name: &str) -> Self {
        let leftovers = match &self.leftovers {
            Leftovers::Files(folder) => Leftovers::Files(folder.join(name)),
            other => other.clone(),
        };
        Self { path: self.path_of(name), leftovers, ..self.clone() }
    }

    fn path_of(&self, name: impl ToString) -> Path {
        self.path.clone().join(name.to_string())
    }

    pub(crate) fn subfolders(&self) -> Result<Vec<String>> {
        let listing = self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.path)))?;
        Ok(listing.common_prefixes.iter().filter_map(|run| run.filename().map(String::from)).collect())
    }

    /// All files, whatever their names.
    pub(crate) fn all_files(&self) -> Result<Vec<ObjectMeta>> {
        Ok(self.runtime.block_on(self.objects.list_with_delimiter(Some(&self.path)))?.objects)
    }

    pub(crate) fn list(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        for object in self.all_files()? {
            let text = object.location.filename().unwrap_or_default();
            if let Some(name) = FileName::parse(text) {
                listing.files.insert(name, Version::new(object.size, object.e_tag.as_deref()));
            } else if let Some(name) = text.strip_suffix(MARKER_SUFFIX).and_then(FileName::parse) {
                listing.unfinished.push((name, text.into()));
            }
        }
        if let Leftovers::Files(folder) = &self.leftovers {
            for file in folder.read_dir().into_iter().flatten().flatten() {
                let text = file.file_name().to_string_lossy().into_owned();
                if let Some(name) = text.split_once('#').and_then(|(name, _)| FileName::parse(name)) {
                    listing.unfinished.push((name, text));
                }
            }
        }
        Ok(listing)
    }

    /// The whole of a file that holds no tensors, unless it does not exist.
    pub(crate) fn read(&self, name: impl ToString) -> Result<Option<Vec<u8>>> {
        let name = name.to_string();
        self.runtime.block_on(async {
            match self.objects.get(&self.path_of(&name)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(file) if file.meta.size > MAX_MANIFEST_BYTES => {
                    Err(Error::Damaged(format!("{name} is longer than 1 GiB")))
                }
                file => Ok(Some(file?.bytes().await?.into())),
            }
        })
    }

    pub(crate) fn write(&self, name: impl ToString, bytes: Vec<u8>) -> Result<()> {
        self.runtime.block_on(self.objects.put(&self.path_of(name), bytes.into()))?;
        Ok(())
    }

    /// Files that are gone already are no error.
    pub(crate) fn delete(&self, names: impl IntoIterator<Item = impl ToString>) -> Result<()> {
        let paths: Vec<_> = names.into_iter().map(|name| Ok(self.path_of(name))).collect();
        self.runtime.block_on(async {
            let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        })
    }

    pub(crate) fn download(
        &self,
        name: impl ToString,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Download {
        Download::start(self.runtime.clone(), self.objects.clone(), self.path_of(name), ranges)
    }

    pub(crate) fn upload(&self, name: FileName, bytes: u64) -> Result<FileWriter> {
        let path = self.path_of(name);
        let upload: Box<dyn MultipartUpload> = match &self.leftovers {
            Leftovers::Uploads(bucket) => {
                let marker = self.path_of(format!("{name}{MARKER_SUFFIX}"));
                Box::new(self.runtime.block_on(MarkedUpload::start(bucket.clone(), path, marker))?)
            }
            Leftovers::Files(_) | Leftovers::Expiring => {
                self.runtime.block_on(self.objects.put_multipart(&path))?
            }
        };
        Ok(FileWriter::start(self.runtime.clone(), upload, bytes))
    }

    /// Takes an entry of [`Listing::unfinished`]. Rights to abort may be missing, which must not stop a checkpoint.
    pub(crate) fn discard(&self, (name, trace): &(FileName, String)) {
        match &self.leftovers {
            Leftovers::Files(folder) => drop(std::fs::remove_file(folder.join(trace))),
            Leftovers::Uploads(bucket) => {
                let (path, marker) = (self.path_of(name), self.path_of(trace));
                drop(self.runtime.block_on(MarkedUpload::abort_marked(&**bucket, &path, &marker)));
            }
            Leftovers::Expiring => {}
        }
    }
}
