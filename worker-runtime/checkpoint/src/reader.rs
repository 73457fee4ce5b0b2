//! Finds stored checkpoints, and opens them whatever their format.

use std::cmp::Reverse;

use object_store::ObjectMeta;

use crate::file_name::FileName;
use crate::folder::Folder;
use crate::format_1::Format1File;
use crate::manifest::Manifest;
use crate::{Error, Header, PartBuffers, Pickles, Result, format_2};

pub(crate) const MANIFEST_SUFFIX: &str = ".json";
pub(crate) const FORMAT_1_SUFFIX: &str = ".ckpt";

/// A checkpoint, as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its step, or 0 if its file has been given another name.
    pub step: u64,
    /// When it was written, in milliseconds since 1970.
    pub written: i64,
    /// The name of its manifest, or of its only file.
    pub file: String,
    bytes: u64,
}

impl Entry {
    pub(crate) fn of(object: &ObjectMeta) -> Self {
        let file = object.location.filename().unwrap_or_default().to_owned();
        let step = FileName::parse(&file).map_or(0, FileName::step);
        Self { step, written: object.last_modified.timestamp_millis(), file, bytes: object.size }
    }

    /// A sentence that says what is wrong with it.
    pub fn describe_damage(&self, cause: &str) -> String {
        match FileName::parse(&self.file) {
            Some(_) => format!("The checkpoint of step {} is damaged: {cause}.", self.step),
            None => format!("The checkpoint {} is damaged: {cause}.", self.file),
        }
    }
}

/// A run's checkpoints, the latest first. The order is by step and not by time, so that a dropped worker
/// which goes on saving cannot set the job back.
pub(crate) fn list(folder: &Folder) -> Result<Vec<Entry>> {
    let mut entries: Vec<_> = folder.all_files()?.iter().map(Entry::of).collect();
    entries.retain(|entry| {
        matches!(FileName::parse(&entry.file), Some(FileName::Manifest(_) | FileName::Format1(_)))
    });
    entries.sort_by_key(|entry| Reverse((entry.step, entry.written)));
    Ok(entries)
}

/// A checkpoint whose description has been read and checked, and whose files are all there.
pub(crate) enum Opened {
    Format1(Format1File),
    Format2(Manifest),
}

impl Opened {
    pub(crate) fn new(folder: &Folder, entry: &Entry) -> Result<Self> {
        if !entry.file.ends_with(MANIFEST_SUFFIX) {
            return Format1File::open(folder, &entry.file, entry.bytes).map(Self::Format1);
        }
        let manifest =
            Manifest::decode(&folder.read(&entry.file)?.ok_or_else(|| Error::missing(&entry.file))?)?;
        format_2::require_files(folder, &manifest.index)?;
        Ok(Self::Format2(manifest))
    }

    pub(crate) fn header(&self) -> Header {
        match self {
            Self::Format1(file) => file.header,
            Self::Format2(manifest) => manifest.header,
        }
    }

    pub(crate) fn read(
        &self,
        folder: &Folder,
        pickles: Pickles,
        buffers: &mut dyn PartBuffers,
    ) -> Result<()> {
        match self {
            Self::Format1(file) => {
                buffers.prepare(None, &file.parts, pickles)?;
                file.read(folder, Some(buffers))
            }
            Self::Format2(Manifest { state, index, .. }) => {
                let wanted = buffers.prepare(Some(state.get()), &format_2::tensors_of(index), pickles)?;
                format_2::read(folder, index, &wanted, buffers)
            }
        }
    }
}

/// What a search for a valid checkpoint has found.
#[derive(Debug, Default)]
pub struct SearchResult {
    /// The header of the checkpoint that was used, if any was valid.
    pub header: Option<Header>,
    /// A sentence on each damaged checkpoint that came before it.
    pub damage: Vec<String>,
}

/// How often a search begins again because the run's writer has removed what it was reading.
const MAX_SEARCHES: usize = 4;

/// Calls `take` on the checkpoints that `list` gives, until it finds one undamaged.
pub(crate) fn first_valid(
    folder: &Folder,
    list: impl Fn() -> Result<Vec<Entry>>,
    mut take: impl FnMut(&Opened) -> Result<()>,
) -> Result<SearchResult> {
    'search: for _ in 0..MAX_SEARCHES {
        let mut damage = Vec::new();
        for entry in list()? {
            match Opened::new(folder, &entry).and_then(|opened| take(&opened).map(|()| opened.header())) {
                Ok(header) => return Ok(SearchResult { header: Some(header), damage }),
                Err(Error::Damaged(_)) if !list()?.contains(&entry) => continue 'search,
                Err(Error::Damaged(cause)) => damage.push(entry.describe_damage(&cause)),
                Err(error) => return Err(error),
            }
        }
        return Ok(SearchResult { header: None, damage });
    }
    Err(Error::Unavailable("its checkpoints are replaced faster than they can be read".into()))
}
