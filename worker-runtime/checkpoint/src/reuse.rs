//! Finds the tensors that an earlier checkpoint holds already, and decides which of its files to refer to.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use crate::checksum::Checksum;
use crate::file_name::FileName;
use crate::folder::{Folder, Listing, Version};
use crate::format_2::{self, NamedPart};
use crate::manifest::{Index, Part};
use crate::serializer::checked_bytes;
use crate::{Error, Result, Tensor, TensorSource};

/// A file is let go when less than one part in this many is of use. Writing that part again adds at most a
/// seventh to what has changed.
const MAX_FILE_TO_USE_RATIO: u64 = 8;
/// All kept checkpoints may rest on one copy of a tensor, so that is read again when it was last checked this long ago.
const MAX_UNCHECKED_AGE: Duration = Duration::from_secs(3600);

/// What becomes of a tensor in the next checkpoint.
#[derive(Clone, Debug)]
pub(crate) enum Plan {
    Changed,
    /// It is written again all the same.
    Unchanged,
    Refer(Part),
}

/// The parts that this process has written or read back, by file and offset. No others are trusted.
#[derive(Default)]
pub(crate) struct CheckedParts(HashMap<(FileName, u64), (Version, Instant)>);

impl CheckedParts {
    pub(crate) fn add(&mut self, part: &Part, file: Version) {
        self.0.insert((part.file, part.offset), (file, Instant::now()));
    }

    /// A plan for each of `tensors`, given the checkpoint before.
    ///
    /// The files that it refers to never hold more useless bytes than `tensors` have in all.
    pub(crate) fn plan(
        &mut self,
        (folder, listing): (&Folder, &Listing),
        earlier: &Index,
        tensors: &[Tensor],
        source: &mut dyn TensorSource,
    ) -> Result<Vec<Plan>> {
        self.0.retain(|(file, _), (version, checked)| {
            listing.files.get(file) == Some(version) && checked.elapsed() < MAX_UNCHECKED_AGE
        });
        let mut plans = vec![Plan::Changed; tensors.len()];
        let mut unchanged = BTreeMap::<FileName, Vec<(usize, NamedPart<'_>)>>::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if let Some(found) = counterpart(earlier, tensor)
                && found.part.checksum == Checksum::of(checked_bytes(source, index, tensor)?)
            {
                plans[index] = Plan::Unchanged;
                unchanged.entry(found.part.file).or_default().push((index, found));
            }
        }
        let mut files = Vec::new();
        for (name, parts) in unchanged {
            let (file, used) =
                (&earlier.files[&name], parts.iter().map(|(_, part)| part.bytes()).sum::<u64>());
            if listing.has(name, file.bytes)
                && used.saturating_mul(MAX_FILE_TO_USE_RATIO) >= file.tensor_bytes()
            {
                files.push((file.tensor_bytes() - used, name, parts));
            }
        }
        files.sort_by_key(|(useless, ..)| *useless);
        let mut allowance: u64 = tensors.iter().map(Tensor::bytes).sum();
        for (useless, name, parts) in files {
            if useless <= allowance && self.check(folder, earlier, &listing.files[&name], &parts)? {
                allowance -= useless;
                for (index, found) in parts {
                    plans[index] = Plan::Refer(found.part.clone());
                }
            }
        }
        Ok(plans)
    }

    /// Whether `parts`, which lie in one file, are sound.
    fn check(
        &mut self,
        folder: &Folder,
        earlier: &Index,
        file: &Version,
        parts: &[(usize, NamedPart<'_>)],
    ) -> Result<bool> {
        let is_unchecked = |each: &NamedPart<'_>| !self.0.contains_key(&(each.part.file, each.part.offset));
        let unchecked: Vec<_> = parts.iter().map(|(_, part)| *part).filter(is_unchecked).collect();
        match format_2::verify_parts(folder, earlier, unchecked.iter().copied()) {
            Ok(()) => {
                for each in unchecked {
                    self.add(each.part, file.clone());
                }
                Ok(true)
            }
            // A bad sector shows as an error of the store, and must not keep every later checkpoint from being saved.
            Err(Error::Damaged(cause) | Error::Unavailable(cause)) => {
                tracing::warn!(
                    "Writing unchanged tensors again, since their stored copy cannot be used: {cause}."
                );
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

/// The part of `earlier` that has the same name, type and elements as `tensor`.
fn counterpart<'a>(earlier: &'a Index, tensor: &Tensor) -> Option<NamedPart<'a>> {
    let (name, stored) = earlier.tensors.get_key_value(&tensor.name)?;
    let part = stored.parts.iter().find(|part| part.shard == tensor.shard)?;
    (stored.dtype == tensor.dtype && stored.shape == tensor.shape).then_some(NamedPart {
        name,
        tensor: stored,
        part,
    })
}
