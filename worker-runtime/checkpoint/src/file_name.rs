//! The names of the files in a run's folder. A file with any other name is never read or removed.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use serde::{Deserialize, Serialize};

/// One attempt to save a step. A step may be saved twice, and the second must not touch the first's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SaveId {
    /// The step that it saves.
    pub step: u64,
    /// Tells it from other attempts.
    pub nonce: u32,
}

impl SaveId {
    /// A new attempt to save `step`.
    pub fn draw(step: u64) -> Self {
        Self { step, nonce: RandomState::new().hash_one(Instant::now()) as u32 }
    }
}

/// What one rank writes in one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ShareId {
    pub(crate) save: SaveId,
    pub(crate) rank: u64,
}

/// Which of a share's tensors a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Group {
    Changed,
    /// Those that are written again only to let go of an earlier file. Apart from the others, they can stay.
    Unchanged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) enum FileName {
    /// A whole checkpoint of this step.
    Format1(u64),
    /// Makes the checkpoint of this step exist.
    Manifest(u64),
    Tensors(ShareId, Group),
    /// Says that the share is being written, and lists the earlier files that it will refer to.
    Claim(ShareId),
    /// Says what the share consists of, once it is written.
    Receipt(ShareId),
}

impl FileName {
    pub(crate) fn step(self) -> u64 {
        match self {
            Self::Format1(step) | Self::Manifest(step) => step,
            Self::Tensors(share, _) | Self::Claim(share) | Self::Receipt(share) => share.save.step,
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (step, rest) = text.strip_prefix("step-")?.split_once('.')?;
        let step = step.parse().ok()?;
        let name = match rest {
            "ckpt" => Self::Format1(step),
            "json" => Self::Manifest(step),
            _ => {
                let (nonce, rest) = rest.split_once(".rank-")?;
                let (rank, suffix) = rest.split_once('.')?;
                let save = SaveId { step, nonce: u32::from_str_radix(nonce, 16).ok()? };
                let share = ShareId { save, rank: rank.parse().ok()? };
                match suffix {
                    "safetensors" => Self::Tensors(share, Group::Changed),
                    "unchanged.safetensors" => Self::Tensors(share, Group::Unchanged),
                    "claim" => Self::Claim(share),
                    "receipt" => Self::Receipt(share),
                    _ => return None,
                }
            }
        };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (share, suffix) = match self {
            Self::Format1(step) => return write!(formatter, "step-{step:012}.ckpt"),
            Self::Manifest(step) => return write!(formatter, "step-{step:012}.json"),
            Self::Tensors(share, Group::Changed) => (share, "safetensors"),
            Self::Tensors(share, Group::Unchanged) => (share, "unchanged.safetensors"),
            Self::Claim(share) => (share, "claim"),
            Self::Receipt(share) => (share, "receipt"),
        };
        let ShareId { save: SaveId { step, nonce }, rank } = share;
        write!(formatter, "step-{step:012}.{nonce:08x}.rank-{rank}.{suffix}")
    }
}

impl From<FileName> for String {
    fn from(name: FileName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for FileName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:.100?} is not the name of a checkpoint's file"))
    }
}
