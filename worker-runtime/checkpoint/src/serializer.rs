//! What the training script supplies: the way from its state to text and tensors, and back.

use std::time::Duration;

use crate::{Error, Progress, Region, Result, Tensor};

/// What a checkpoint says of the training that led to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// How many steps were taken.
    pub step: u64,
    /// How long those steps took.
    pub training_milliseconds: u64,
    /// How many ranks the job had.
    pub ranks: u64,
}

impl Header {
    pub(crate) fn progress(self) -> Progress {
        Progress { step: self.step, training_time: Duration::from_millis(self.training_milliseconds) }
    }
}

/// How the ranks hold a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// Each has all of it, so any one can save it.
    Whole,
    /// Each has shards that no other has.
    Sharded,
}

/// A state, without the bytes of its tensors.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// JSON that refers to tensors by name.
    pub state: String,
    /// The tensors, or the shards of them, that this rank would write.
    pub tensors: Vec<Tensor>,
}

/// Turns a state's last commit into the contents of a checkpoint, and such contents into the state.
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

/// The bytes of some tensors.
pub trait TensorSource {
    /// The bytes of one. They are asked for one at a time, so that a GPU's tensors never all lie in host
    /// memory, and may be asked for twice.
    fn bytes(&mut self, index: usize) -> Result<&[u8]>;
}

/// A commit on its way into a checkpoint.
pub trait Export: TensorSource {
    /// The names of the weights that hold an inf or a NaN.
    fn non_finite_weights(&self) -> Result<Vec<String>>;

    /// Describes the commit. Its tensors are then those of this source, in the same order.
    fn serialize(&mut self) -> Result<Contents>;
}

/// Whether the reader of a checkpoint may load any pickle in it, which can run code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pickles {
    /// It is the run's own checkpoint, or the user has said so.
    Allowed,
    /// Only ordinary data may be loaded.
    Refused,
}

/// Memory of the script's for a checkpoint, so that its tensors can adopt it without a copy.
pub trait PartBuffers {
    /// Drops the buffers of any other checkpoint. Gives the region that it wants of each tensor, or `None`
    /// for all of it. Format 1 has no `state`, and its tensors are the bytes of its parts.
    fn prepare(
        &mut self,
        state: Option<&str>,
        tensors: &[Tensor],
        pickles: Pickles,
    ) -> Result<Vec<Option<Region>>>;

    /// The buffer for one tensor, which is made when it is first asked for.
    fn buffer(&mut self, index: usize, length: usize) -> Result<&mut [u8]>;
}

/// A checkpoint on its way into the state.
pub trait Import: PartBuffers {
    /// Deserializes the buffers into the state. Their checksums have been checked by then.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// The bytes of `tensor`, which has this `index` in `source`.
pub(crate) fn checked_bytes<'a>(
    source: &'a mut dyn TensorSource,
    index: usize,
    tensor: &Tensor,
) -> Result<&'a [u8]> {
    let bytes = source.bytes(index)?;
    if bytes.len() as u64 != tensor.bytes() {
        return Err(Error::Incomplete(format!("\"{}\" is not as long as its shape says", tensor.name)));
    }
    Ok(bytes)
}
