//! Writes checkpoints of format 2. Each rank that has a share of the tensors writes files of its own, and
//! the manifest comes last. [`crate::prune`] says how writers and pruners keep out of each other's way.

use std::collections::BTreeSet;

use serde_json::value::RawValue;

use crate::checksum::{Checksum, Hasher};
use crate::file_name::{FileName, Group, ShareId};
use crate::file_writer::MIN_CHUNK_BYTES;
use crate::folder::{Folder, Listing, Version};
use crate::manifest::{File, Index, Manifest, Part, Receipt};
use crate::prune::Pruner;
use crate::reuse::{CheckedParts, Plan};
use crate::serializer::checked_bytes;
use crate::{Contents, Error, Header, Result, SaveId, Store, Tensor, TensorSource, safetensors};

/// One process's way into a run's folder. It remembers what it has checked there.
pub struct Writer {
    folder: Folder,
    checked: CheckedParts,
    pruner: Pruner,
    published: Option<SaveId>,
}

impl Writer {
    /// For the folder of `run`, which need not exist.
    pub fn new(store: &Store, run: &str) -> Self {
        Self {
            folder: store.root.child(run),
            checked: CheckedParts::default(),
            pruner: Pruner::default(),
            published: None,
        }
    }

    /// Saves a state that this rank has all of. It replaces any checkpoint of the same step.
    pub fn save(&mut self, header: Header, contents: &Contents, source: &mut dyn TensorSource) -> Result<()> {
        let save = SaveId::draw(header.step);
        self.save_share(save, 0, contents, source)
            .and_then(|()| self.publish(save, 1, header, &contents.state))
            .inspect_err(|_| self.give_up(save))
    }

    /// Stores one rank's share of a checkpoint. All ranks pass the same `save`. Only rank 0 writes the
    /// tensors that are not sharded.
    pub fn save_share(
        &mut self,
        save: SaveId,
        rank: u64,
        contents: &Contents,
        source: &mut dyn TensorSource,
    ) -> Result<()> {
        let share = ShareId { save, rank };
        let index = self.write_tensors(share, &contents.tensors, source)?;
        self.write_receipt(share, &Receipt::Stored(index))
    }

    /// In place of a share, tells rank 0 that this rank's shard of `weight` is no longer finite.
    pub fn refuse_share(&mut self, save: SaveId, rank: u64, weight: &str) -> Result<()> {
        self.write_receipt(ShareId { save, rank }, &Receipt::NotFinite(weight.into()))
    }

    /// Those of the `ranks` that have neither stored nor refused their shares yet.
    pub fn missing_shares(&self, save: SaveId, ranks: u64) -> Result<Vec<u64>> {
        let files = self.folder.list()?.files;
        Ok((0..ranks)
            .filter(|&rank| !files.contains_key(&FileName::Receipt(ShareId { save, rank })))
            .collect())
    }

    /// Makes a checkpoint of the shares of the first `writers` ranks, or fails if any is not there.
    pub fn publish(&mut self, save: SaveId, writers: u64, header: Header, state: &str) -> Result<()> {
        let mut index = Index::default();
        for rank in 0..writers {
            let receipt = self.folder.read(FileName::Receipt(ShareId { save, rank }))?;
            match receipt.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
                Some(Receipt::Stored(share)) => index.merge(share)?,
                Some(Receipt::NotFinite(weight)) => return Err(Error::NotFinite(weight)),
                None => {
                    let cause = format!(
                        "the shards of rank {rank} are not there. Every node must see the same files"
                    );
                    return Err(Error::Unavailable(cause));
                }
            }
        }
        self.write_manifest(save, writers, header, state, index)?;
        self.published = Some(save);
        Ok(())
    }

    /// Removes what a save that has failed has written. If the store is down, a later save does that.
    pub fn give_up(&mut self, save: SaveId) {
        let is_its =
            |name| matches!(name, FileName::Claim(share) | FileName::Receipt(share) if share.save == save);
        let _ = self.folder.list().and_then(|listing| self.pruner.sweep(&self.folder, &listing, is_its));
    }

    /// Keeps `keep` checkpoints up to the one that it has saved last, and removes all that they do not need.
    pub fn prune(&mut self, keep: usize) -> Result<()> {
        self.published.map_or(Ok(()), |save| self.pruner.prune(&self.folder, save, keep))
    }

    fn write_tensors(
        &mut self,
        share: ShareId,
        tensors: &[Tensor],
        source: &mut dyn TensorSource,
    ) -> Result<Index> {
        let listing = self.folder.list()?;
        if share.rank == 0 {
            self.make_room(&listing, share.save.step);
        }
        let mut index = Index::default();
        let (mut changed, mut unchanged) = (Vec::new(), Vec::new());
        let (earlier, plans) = self.claim(share, &listing, tensors, source)?;
        for (number, (tensor, plan)) in tensors.iter().zip(plans).enumerate() {
            match plan {
                _ if tensor.shard.is_some() && tensor.bytes() == 0 => index.add(tensor, None),
                Plan::Changed => changed.push(number),
                Plan::Unchanged => unchanged.push(number),
                Plan::Refer(part) => {
                    index.files.insert(part.file, earlier.files[&part.file].clone());
                    index.add(tensor, Some(part));
                }
            }
        }
        for (group, chosen) in [(Group::Changed, changed), (Group::Unchanged, unchanged)] {
            if !chosen.is_empty() {
                self.write_file(FileName::Tensors(share, group), tensors, chosen, source, &mut index)?;
            }
        }
        Ok(index)
    }

    /// What killed saves of earlier steps have left may fill the disk, so it cannot wait for this save to succeed.
    fn make_room(&mut self, listing: &Listing, step: u64) {
        if listing.files.keys().any(|name| matches!(name, FileName::Claim(_)) && name.step() < step) {
            let _ = self.pruner.sweep(&self.folder, listing, |name| {
                name.step() < step && !matches!(name, FileName::Receipt(_))
            });
        }
    }

    /// Decides what to refer to, and keeps pruners from that and from the share's own files.
    fn claim(
        &mut self,
        share: ShareId,
        listing: &Listing,
        tensors: &[Tensor],
        source: &mut dyn TensorSource,
    ) -> Result<(Index, Vec<Plan>)> {
        let manifests = FileName::Manifest(0)..=FileName::Manifest(share.save.step);
        let latest = listing.files.range(manifests).next_back();
        let earlier = latest.and_then(|(name, _)| Manifest::decode(&self.folder.read(name).ok()??).ok());
        let earlier = earlier.map(|manifest| manifest.index).unwrap_or_default();
        let mut plans = self.checked.plan((&self.folder, listing), &earlier, tensors, source)?;
        let file_of = |plan: &Plan| if let Plan::Refer(part) = plan { Some(part.file) } else { None };
        let needed: BTreeSet<_> = plans.iter().filter_map(file_of).collect();
        self.folder
            .write(FileName::Claim(share), serde_json::to_vec(&needed).map_err(std::io::Error::from)?)?;
        if let Some((name, version)) = latest
            && !needed.is_empty()
            && self.folder.list()?.files.get(name) != Some(version)
        {
            plans.fill(Plan::Changed);
        }
        Ok((earlier, plans))
    }

    fn write_file(
        &mut self,
        name: FileName,
        tensors: &[Tensor],
        chosen: Vec<usize>,
        source: &mut dyn TensorSource,
        index: &mut Index,
    ) -> Result<()> {
        let layout = safetensors::lay_out(tensors, chosen)?;
        let header_bytes = layout.header.len() as u64;
        let mut upload = self.folder.upload(name, layout.bytes)?;
        upload.write(&layout.header)?;
        let (mut offset, mut parts) = (header_bytes, Vec::new());
        for number in layout.order {
            let (tensor, mut hasher) = (&tensors[number], Hasher::default());
            for chunk in checked_bytes(source, number, tensor)?.chunks(MIN_CHUNK_BYTES) {
                hasher.update(chunk);
                upload.write(chunk)?;
            }
            parts.push((
                tensor,
                Part { file: name, offset, checksum: hasher.finish(), shard: tensor.shard.clone() },
            ));
            offset += tensor.bytes();
        }
        let version = Version::new(layout.bytes, upload.finish()?.e_tag.as_deref());
        let header_checksum = Checksum::of(&layout.header);
        index.files.insert(name, File { bytes: layout.bytes, header_bytes, header_checksum });
        for (tensor, part) in parts {
            self.checked.add(&part, version.clone());
            index.add(tensor, Some(part));
        }
        Ok(())
    }

    fn write_receipt(&self, share: ShareId, receipt: &Receipt) -> Result<()> {
        self.folder
            .write(FileName::Receipt(share), serde_json::to_vec(receipt).map_err(std::io::Error::from)?)
    }

    fn write_manifest(
        &self,
        save: SaveId,
        writers: u64,
        header: Header,
        state: &str,
        index: Index,
    ) -> Result<()> {
        index.validate().map_err(Error::Incomplete)?;
        let state =
            RawValue::from_string(state.into()).map_err(|error| Error::Incomplete(error.to_string()))?;
        let manifest = Manifest { header, state, index };
        let bytes = manifest.encode()?;
        let listing = self.folder.list()?;
        let is_claimed = |rank| listing.files.contains_key(&FileName::Claim(ShareId { save, rank }));
        let are_there = manifest.index.files.iter().all(|(name, file)| listing.has(*name, file.bytes));
        if !are_there || !(0..writers).all(is_claimed) {
            return Err(Error::Unavailable(format!(
                "files of step {} were removed while it was saved",
                save.step
            )));
        }
        self.folder.write(FileName::Manifest(header.step), bytes)
    }
}
