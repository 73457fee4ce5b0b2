//! Removes old checkpoints, and then the files that nothing needs.
//!
//! Other processes may be saving meanwhile: other ranks, or a dropped worker that has not noticed. No store
//! has locks, so each side first writes and then looks:
//!
//! - A writer puts a claim before its first file, and then looks that the checkpoint whose files it will refer
//!   to is still there. It puts a receipt after its last file, and then looks that its claim is still there.
//! - A pruner deletes manifests and claims, and then looks what the remaining manifests, claims and receipts need.
//!
//! So either the pruner spares a file, or the writer learns that it may be gone. A writer that has got past
//! its receipt may yet replace the manifest of its step, so only a checkpoint of a later step ends that receipt.

use std::collections::{BTreeSet, HashMap};

use crate::file_name::FileName;
use crate::folder::{Folder, Listing, Version};
use crate::manifest::{Manifest, Receipt};
use crate::{Error, Result, SaveId};

/// The files of tensors that a manifest, a claim or a receipt refers to.
#[derive(Clone)]
enum Needs {
    These(Vec<FileName>),
    /// It cannot be read, and may be mended or be of a later release.
    AnyUpToItsStep,
}

#[derive(Default)]
pub(crate) struct Pruner {
    /// Spares reading every kept manifest after every save.
    known: HashMap<FileName, (Version, Needs)>,
}

impl Pruner {
    /// Keeps `keep` checkpoints up to that of `saved`. Later ones may be damaged, so they do
    /// not count. Other saves up to that step are given up.
    pub(crate) fn prune(&mut self, folder: &Folder, saved: SaveId, keep: usize) -> Result<()> {
        let step = saved.step;
        let listing = folder.list()?;
        let is_checkpoint = |name: &&FileName| matches!(name, FileName::Manifest(_) | FileName::Format1(_));
        let checkpoints = || listing.files.keys().filter(is_checkpoint).filter(|name| name.step() <= step);
        let steps: BTreeSet<_> = checkpoints().map(|name| name.step()).collect();
        let kept: BTreeSet<_> = steps.into_iter().rev().take(keep).collect();
        folder.delete(
            checkpoints().filter(|name| !kept.contains(&name.step()) || **name == FileName::Format1(step)),
        )?;
        self.sweep(folder, &listing, |name| match name {
            FileName::Receipt(share) => share.save == saved || share.save.step < step,
            _ => name.step() <= step,
        })
    }

    /// Deletes the claims and receipts that `is_given_up` picks, and removes what of `listing` is then not needed.
    pub(crate) fn sweep(
        &mut self,
        folder: &Folder,
        listing: &Listing,
        is_given_up: impl Fn(FileName) -> bool,
    ) -> Result<()> {
        let is_of_a_save = |name: &&FileName| matches!(name, FileName::Claim(_) | FileName::Receipt(_));
        folder.delete(listing.files.keys().filter(is_of_a_save).filter(|name| is_given_up(**name)))?;

        // Each file in `listing` was claimed before that was taken, so this one has its claim, its receipt or its manifest.
        let remaining = folder.list()?;
        self.known.retain(|name, (version, _)| remaining.files.get(name) == Some(version));
        let (mut needed, mut unknown_up_to) = (BTreeSet::new(), None);
        for (&name, version) in &remaining.files {
            if matches!(name, FileName::Manifest(_) | FileName::Claim(_) | FileName::Receipt(_)) {
                match self.needs(folder, name, version)? {
                    Some(Needs::These(files)) => needed.extend(files),
                    Some(Needs::AnyUpToItsStep) => unknown_up_to = unknown_up_to.max(Some(name.step())),
                    // Another writer has saved since the listing, and prunes in its turn.
                    None => return Ok(()),
                }
            }
        }
        let is_claimed = |share| remaining.files.contains_key(&FileName::Claim(share));
        for unfinished in &listing.unfinished {
            let is_abandoned = match unfinished.0 {
                FileName::Tensors(share, _) => !is_claimed(share),
                name => is_given_up(name),
            };
            if is_abandoned {
                folder.discard(unfinished);
            }
        }
        folder.delete(listing.files.keys().filter(|name| match name {
            FileName::Tensors(share, _) => {
                !needed.contains(*name) && !is_claimed(*share) && Some(name.step()) > unknown_up_to
            }
            _ => false,
        }))
    }

    /// Gives `None` if the file is gone.
    fn needs(&mut self, folder: &Folder, name: FileName, version: &Version) -> Result<Option<Needs>> {
        if let Some((_, needs)) = self.known.get(&name) {
            return Ok(Some(needs.clone()));
        }
        let files = match (name, folder.read(name)) {
            (_, Ok(None)) => return Ok(None),
            (FileName::Claim(_), Ok(Some(bytes))) => serde_json::from_slice(&bytes).ok(),
            (FileName::Receipt(_), Ok(Some(bytes))) => {
                serde_json::from_slice(&bytes).ok().map(|receipt| match receipt {
                    Receipt::Stored(index) => index.files.into_keys().collect(),
                    Receipt::NotFinite(_) => Vec::new(),
                })
            }
            (_, Ok(Some(bytes))) => {
                Manifest::decode(&bytes).ok().map(|each| each.index.files.into_keys().collect())
            }
            (_, Err(Error::Damaged(_))) => None,
            (_, Err(error)) => return Err(error),
        };
        let needs = files.map_or(Needs::AnyUpToItsStep, Needs::These);
        self.known.insert(name, (version.clone(), needs.clone()));
        Ok(Some(needs))
    }
}
