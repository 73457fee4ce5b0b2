//! Reads the tensors that a manifest lists, and checks every byte that it reads.

use std::collections::BTreeMap;

use crate::checksum::Hasher;
use crate::download::Download;
use crate::file_name::FileName;
use crate::folder::Folder;
use crate::manifest::{File, Index, Part, StoredTensor};
use crate::{Error, PartBuffers, Region, Result, Tensor};

/// A part, with the tensor that it belongs to.
#[derive(Clone, Copy)]
pub(crate) struct NamedPart<'a> {
    pub(crate) name: &'a str,
    pub(crate) tensor: &'a StoredTensor,
    pub(crate) part: &'a Part,
}

impl NamedPart<'_> {
    pub(crate) fn bytes(self) -> u64 {
        self.tensor.bytes_of(self.part)
    }

    fn range(self) -> std::ops::Range<u64> {
        self.part.offset..self.part.offset + self.bytes()
    }

    /// Takes its bytes from `download`, and copies those that lie in the region of `target` there.
    fn read(self, download: &mut Download, target: Option<(&Region, &mut [u8])>) -> Result<()> {
        let (mut hasher, mut position) = (Hasher::default(), 0);
        if let Some((region, buffer)) = target {
            let element = self.tensor.dtype.bytes();
            for span in self.tensor.region_of(self.part).spans_to(region) {
                download.pass(span.source * element - position, |bytes| hasher.update(bytes))?;
                let place =
                    &mut buffer[(span.target * element) as usize..][..(span.length * element) as usize];
                download.fill(place, |bytes| hasher.update(bytes))?;
                position = (span.source + span.length) * element;
            }
        }
        download.pass(self.bytes() - position, |bytes| hasher.update(bytes))?;
        if hasher.finish() != self.part.checksum {
            return Err(Error::Damaged(format!(
                "the checksum of \"{}\" in {} is wrong",
                self.name, self.part.file
            )));
        }
        Ok(())
    }
}

fn parts_of<'a>((name, tensor): (&'a String, &'a StoredTensor)) -> impl Iterator<Item = NamedPart<'a>> {
    tensor.parts.iter().map(move |part| NamedPart { name, tensor, part })
}

/// Every tensor, whole, in the order of the names.
pub(crate) fn tensors_of(index: &Index) -> Vec<Tensor> {
    let describe = |(name, stored): (&String, &StoredTensor)| Tensor {
        name: name.clone(),
        dtype: stored.dtype,
        shape: stored.shape.clone(),
        shard: None,
    };
    index.tensors.iter().map(describe).collect()
}

/// Fails unless each file is there, and is as long as it should be.
pub(crate) fn require_files(folder: &Folder, index: &Index) -> Result<()> {
    let listing = folder.list()?;
    match index.files.iter().find(|(name, file)| !listing.has(**name, file.bytes)) {
        None => Ok(()),
        Some((name, _)) if !listing.files.contains_key(name) => Err(Error::missing(name)),
        Some((name, _)) => Err(Error::Damaged(format!("{name} is not as long as the manifest says"))),
    }
}

/// Checks the header of a file, and has `read` take each of `parts` from one download of it.
fn read_file<'a, T>(
    folder: &Folder,
    (name, file): (FileName, &File),
    mut parts: Vec<(NamedPart<'a>, T)>,
    mut read: impl FnMut(NamedPart<'a>, T, &mut Download) -> Result<()>,
) -> Result<()> {
    parts.sort_by_key(|(each, _)| (each.part.offset, each.bytes()));
    let ranges = std::iter::once(0..file.header_bytes).chain(parts.iter().map(|(each, _)| each.range()));
    let (mut download, mut hasher) = (folder.download(name, ranges), Hasher::default());
    download.pass(file.header_bytes, |bytes| hasher.update(bytes))?;
    if hasher.finish() != file.header_checksum {
        return Err(Error::Damaged(format!("the checksum of the header of {name} is wrong")));
    }
    parts.into_iter().try_for_each(|(part, tag)| read(part, tag, &mut download))
}

pub(crate) fn verify_parts<'a>(
    folder: &Folder,
    index: &Index,
    parts: impl IntoIterator<Item = NamedPart<'a>>,
) -> Result<()> {
    by_file(parts.into_iter().map(|part| (part, ()))).into_iter().try_for_each(|(name, parts)| {
        read_file(folder, (name, &index.files[&name]), parts, |part, (), download| part.read(download, None))
    })
}

pub(crate) fn verify(folder: &Folder, index: &Index) -> Result<()> {
    verify_parts(folder, index, index.tensors.iter().flat_map(parts_of))
}

/// Fills `buffers` with the `wanted` region of each tensor. Shards outside that are not read.
pub(crate) fn read(
    folder: &Folder,
    index: &Index,
    wanted: &[Option<Region>],
    buffers: &mut dyn PartBuffers,
) -> Result<()> {
    let (mut targets, mut parts) = (Vec::new(), Vec::new());
    for (number, (name, tensor)) in index.tensors.iter().enumerate() {
        let region = Region::or_whole(wanted.get(number).and_then(Option::as_ref), &tensor.shape);
        if !region.lies_in(&tensor.shape) {
            return Err(Error::Incomplete(format!("\"{name}\" has no region {region:?}")));
        }
        let length = tensor.dtype.bytes_of(&region.shape) as usize;
        buffers.buffer(number, length)?;
        let is_needed = |each: &NamedPart<'_>| {
            each.part.shard.as_ref().is_none_or(|shard| shard.overlap(&region).is_some())
        };
        parts.extend(parts_of((name, tensor)).filter(is_needed).map(|part| (part, number)));
        targets.push((region, length));
    }
    by_file(parts).into_iter().try_for_each(|(name, parts)| {
        read_file(folder, (name, &index.files[&name]), parts, |part, number, download| {
            let (region, length) = &targets[number];
            part.read(download, Some((region, buffers.buffer(number, *length)?)))
        })
    })
}

/// Puts one tensor together in `buffer`.
pub(crate) fn read_whole(
    folder: &Folder,
    tensor: (&String, &StoredTensor),
    buffer: &mut Vec<u8>,
) -> Result<()> {
    let (whole, bytes) = (Region::or_whole(None, &tensor.1.shape), tensor.1.dtype.bytes_of(&tensor.1.shape));
    buffer.clear();
    buffer.try_reserve_exact(bytes as usize).map_err(std::io::Error::from)?;
    buffer.resize(bytes as usize, 0);
    parts_of(tensor).try_for_each(|each| {
        each.read(&mut folder.download(each.part.file, Some(each.range())), Some((&whole, buffer)))
    })
}

fn by_file<'a, T>(
    parts: impl IntoIterator<Item = (NamedPart<'a>, T)>,
) -> BTreeMap<FileName, Vec<(NamedPart<'a>, T)>> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (each, tag) in parts {
        files.entry(each.part.file).or_default().push((each, tag));
    }
    files
}
