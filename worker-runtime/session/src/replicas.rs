//! What the training script supplies so that ranks can compare their weights, and take one another's.

use serde::{Deserialize, Serialize};

use crate::Result;

/// A CRC-32, which no change of a single bit or of a 32-bit element escapes.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

/// Why a value should be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaKind {
    /// A weight that all ranks update with the same gradients.
    Trained,
    /// A weight of several elements that no optimizer updates. The script may still write it by rank.
    Frozen,
    /// A number by which an optimizer updates trained weights, such as its learning rate.
    Setting,
}

/// One value that all ranks should hold alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replica {
    /// What all ranks know it by.
    pub key: String,
    /// What the user knows it by. Keras numbers its layers, so this may differ by rank.
    pub name: String,
    /// What it is.
    pub kind: ReplicaKind,
    /// The checksum of a weight, or the bits of a setting as an `f64`.
    pub value: u64,
}

/// How far one rank's weight is from another's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    /// How many elements have other bits.
    pub elements: u64,
    /// The largest difference between two of them. It is infinite if one is NaN.
    pub gap: f64,
    /// The largest absolute value in the other rank's weight.
    pub magnitude: f64,
    /// The step from 1 to the next number of the weight's type.
    pub epsilon: f64,
}

/// A state's replicas, for the length of one comparison.
///
/// Every rank takes part in the collectives, also one that lacks what `root` sends.
pub trait Replicas {
    /// Reads all of them but the frozen weights whose keys are `skipped`.
    fn read(&self, skipped: &[String]) -> Result<Vec<Replica>>;

    /// A collective. A rank that has no such weight, or one of another shape or type, is at no distance.
    fn distance(&self, key: &str, root: usize) -> Result<Distance>;

    /// A collective. If this rank `takes` it, the weight of `root` replaces its own.
    fn share_weight(&self, key: &str, root: usize, takes: bool) -> Result<()>;

    /// A collective. The same for the optimizers' state and settings.
    fn share_optimizers(&self, root: usize, takes: bool) -> Result<()>;

    /// A sentence on what to write, in this framework, so that all ranks keep the same settings.
    fn advice(&self) -> Result<String>;
}
