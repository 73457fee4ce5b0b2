//! The checkpoints that a user names by a path or a URL, and what can be done with them outside a job.

use std::io::{BufWriter, Write};
use std::path::Path;

use crate::folder::Folder;
use crate::manifest::{Index, Manifest};
use crate::reader::{self, FORMAT_1_SUFFIX, MANIFEST_SUFFIX, Opened};
use crate::serializer::checked_bytes;
use crate::{Entry, Error, Header, PartBuffers, Pickles, Result, SearchResult, Store, Tensor, TensorSource};
use crate::{format_2, safetensors};

/// What is known of a checkpoint without reading its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Its step, and more.
    pub header: Header,
    /// The version of its format.
    pub format: u32,
    /// The length of all its tensors.
    pub bytes: u64,
    /// How much of that was written at its step. The rest lies in the files of earlier ones.
    pub new_bytes: u64,
}

/// The checkpoints of a run, or one of them.
pub struct Selection {
    folder: Folder,
    file: Option<String>,
    step: Option<u64>,
}

impl Selection {
    /// `location` is a run's folder, or one checkpoint's file. `step` leaves out the checkpoints of all others.
    pub fn open(location: &str, step: Option<u64>) -> Result<Self> {
        let location = location.trim_end_matches('/');
        let (parent, name) = location.rsplit_once('/').unwrap_or((".", location));
        if [MANIFEST_SUFFIX, FORMAT_1_SUFFIX].iter().any(|suffix| name.ends_with(suffix)) {
            let folder = Store::open(&format!("{parent}/"))?.root;
            let one = Self { folder, file: Some(name.into()), step: None };
            // A run's name may end like a file's.
            if !one.entries()?.is_empty() {
                return Ok(Self { step, ..one });
            }
        }
        Ok(Self { folder: Store::open(&format!("{location}/"))?.root, file: None, step })
    }

    /// The latest comes first.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = match &self.file {
            Some(file) => {
                self.folder.all_files()?.iter().map(Entry::of).filter(|each| each.file == *file).collect()
            }
            None => reader::list(&self.folder)?,
        };
        entries.retain(|entry| self.step.is_none_or(|step| step == entry.step));
        Ok(entries)
    }

    /// Reads no tensor, but finds a file that is missing or has the wrong length.
    pub fn summarize(&self, entry: &Entry) -> Result<Summary> {
        let opened = Opened::new(&self.folder, entry)?;
        let header = opened.header();
        Ok(match opened {
            Opened::Format1(file) => {
                let bytes = file.parts.iter().map(Tensor::bytes).sum();
                Summary { header, format: 1, bytes, new_bytes: bytes }
            }
            Opened::Format2(Manifest { index, .. }) => {
                let bytes = format_2::tensors_of(&index).iter().map(Tensor::bytes).sum();
                let new = index.files.iter().filter(|(name, _)| name.step() == header.step);
                let new_bytes = new.map(|(_, file)| file.tensor_bytes()).sum();
                Summary { header, format: 2, bytes, new_bytes }
            }
        })
    }

    /// Reads all of a checkpoint, and fails with [`Error::Damaged`] unless it is as it was written.
    pub fn verify(&self, entry: &Entry) -> Result<()> {
        match Opened::new(&self.folder, entry)? {
            Opened::Format1(file) => file.read(&self.folder, None),
            Opened::Format2(manifest) => format_2::verify(&self.folder, &manifest.index),
        }
    }

    /// Reads the latest valid checkpoint into `buffers`.
    pub fn read(&self, pickles: Pickles, buffers: &mut dyn PartBuffers) -> Result<SearchResult> {
        reader::first_valid(
            &self.folder,
            || self.entries(),
            |opened| opened.read(&self.folder, pickles, buffers),
        )
    }

    /// Writes whole tensors of the latest valid checkpoint to one safetensors file, holding one at a time.
    ///
    /// `rename` is given all their names, and returns the new name of each that it wants. Only a pickle
    /// knows the names in format 1, so such a checkpoint is read into `buffers` instead.
    pub fn export(
        &self,
        target: &Path,
        rename: &dyn Fn(Vec<String>) -> Result<Vec<Option<String>>>,
        pickles: Pickles,
        buffers: &mut dyn PartBuffers,
    ) -> Result<SearchResult> {
        let export = |opened: &Opened| {
            let Opened::Format2(Manifest { index, .. }) = opened else {
                return opened.read(&self.folder, pickles, buffers);
            };
            let mut source =
                StoredTensors { folder: &self.folder, index, names: Vec::new(), buffer: Vec::new() };
            let mut tensors = Vec::new();
            for (tensor, name) in
                format_2::tensors_of(index).into_iter().zip(rename(index.tensors.keys().cloned().collect())?)
            {
                if let Some(name) = name {
                    source.names.push(tensor.name.clone());
                    tensors.push(Tensor { name, ..tensor });
                }
            }
            write_safetensors(target, &tensors, &mut source)
        };
        reader::first_valid(&self.folder, || self.entries(), export)
    }
}

struct StoredTensors<'a> {
    folder: &'a Folder,
    index: &'a Index,
    names: Vec<String>,
    buffer: Vec<u8>,
}

impl TensorSource for StoredTensors<'_> {
    fn bytes(&mut self, index: usize) -> Result<&[u8]> {
        let name = &self.names[index];
        format_2::read_whole(self.folder, (name, &self.index.tensors[name]), &mut self.buffer)?;
        Ok(&self.buffer)
    }
}

/// Writes a local file, which appears whole or not at all.
pub fn write_safetensors(target: &Path, tensors: &[Tensor], source: &mut dyn TensorSource) -> Result<()> {
    let layout = safetensors::lay_out(tensors, (0..tensors.len()).collect())?;
    let unfinished = target.with_added_extension("partial");
    let unwritable = |error| Error::Unavailable(format!("Cannot write {}: {error}", target.display()));
    let mut write = || {
        let mut file = BufWriter::new(std::fs::File::create(&unfinished).map_err(unwritable)?);
        file.write_all(&layout.header).map_err(unwritable)?;
        for &index in &layout.order {
            file.write_all(checked_bytes(source, index, &tensors[index])?).map_err(unwritable)?;
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).map_err(unwritable)?;
        std::fs::rename(&unfinished, target).map_err(unwritable)
    };
    write().inspect_err(|_| drop(std::fs::remove_file(&unfinished)))
}
