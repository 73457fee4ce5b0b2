//! What the training script supplies: the way from its state to byte strings, and back.

use crate::Result;

/// Turns a state's last commit into the parts of a checkpoint, and such parts into the state.
pub trait Serializer: Send + Sync {
    /// Why a checkpoint would leave a part of the state out, if it would.
    fn export_obstacle(&self) -> Result<Option<String>>;

    /// Lends the last commit, which later commits must leave unchanged until [`end_export`](Self::end_export).
    /// This runs under the commit's lock, on any thread, so it must not wait for a collective.
    fn export(&self) -> Result<Box<dyn Export + '_>>;

    /// Says that the export has been dropped. This runs under the commit's lock too.
    fn end_export(&self) -> Result<()>;

    /// Gives empty buffers to read a checkpoint into.
    fn begin_import(&self) -> Box<dyn Import + '_>;
}

/// A commit on its way into a checkpoint.
pub trait Export {
    /// The names of the weights that hold an inf or a NaN.
    fn non_finite_weights(&self) -> Result<Vec<String>>;

    /// Splits the commit into parts, and returns their lengths.
    fn serialize(&mut self) -> Result<Vec<u64>>;

    /// The bytes of one part. They are asked for one at a time, so that a GPU's tensors never all lie in
    /// host memory.
    fn part(&mut self, index: usize) -> Result<&[u8]>;
}

/// Memory of the script's for the parts of a checkpoint, so that its tensors can adopt it without a copy.
pub trait PartBuffers {
    /// Adds the buffer for the next part.
    fn push(&mut self, length: usize) -> Result<&mut [u8]>;

    /// Drops all buffers, because their checkpoint is damaged.
    fn clear(&mut self);
}

/// A checkpoint on its way into the state.
pub trait Import: PartBuffers {
    /// Deserializes the parts into the state. Their checksum has been checked by then.
    fn finish(self: Box<Self>) -> Result<()>;
}
