use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use roundel_collectives::{DataType, Rank, ReduceOp, Reduction};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::{Error, Result};

/// A name and its shapes, encoded.
const MAX_SIGNATURE_BYTES: usize = 1 << 20;

/// A process set: the ranks among which an operation runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SetId(pub usize);

impl SetId {
    /// All ranks.
    pub const GLOBAL: Self = Self(0);
}

/// What to do with a request's tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    /// Reduce each tensor in place.
    Allreduce(Reduction),
    /// Join each tensor with the other ranks' along its first dimension.
    Allgather,
    /// Reduce each tensor in place, but only in this rank's share of its rows. The rest is spoilt.
    Reducescatter(Reduction),
    /// Send each rank some rows of one tensor, and join what they send.
    Alltoall {
        /// How many rows go to each rank, if not equally many.
        splits: Option<Vec<usize>>,
    },
    /// Overwrite each tensor with the root's.
    Broadcast {
        /// A global rank.
        root: Rank,
    },
    /// Wait for the set's other ranks.
    Barrier,
    /// Feed zeros to the others' allreduces until every rank has joined.
    Join,
    /// Register a process set. All ranks take part, members or not.
    AddProcessSet {
        /// Sorted, with no rank twice.
        ranks: Vec<Rank>,
    },
    /// Retire a process set. All ranks take part.
    RemoveProcessSet(SetId),
    /// Replace each tensor with its Adasum. On GPUs, each worker's tensors are averaged first.
    Adasum {
        /// Applied to each rank's input.
        prescale: f64,
        /// Applied to the result.
        postscale: f64,
    },
    /// An allreduce in which float32 in host memory travels as this type of half precision.
    Compressed(Reduction, DataType),
}

impl Operation {
    pub(crate) fn reduction(&self) -> Option<Reduction> {
        match *self {
            Self::Allreduce(reduction) | Self::Reducescatter(reduction) | Self::Compressed(reduction, _) => {
                Some(reduction)
            }
            Self::Adasum { prescale, postscale } => {
                Some(Reduction { op: ReduceOp::Sum, prescale, postscale })
            }
            _ => None,
        }
    }

    /// Whether the ranks' tensors may differ in their first dimension.
    pub(crate) fn is_ragged(&self) -> bool {
        matches!(self, Self::Allgather | Self::Alltoall { .. })
    }

    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::Allreduce(_) | Self::Adasum { .. } | Self::Compressed(..) => "allreduce",
            Self::Allgather => "allgather",
            Self::Reducescatter(_) => "reducescatter",
            Self::Alltoall { .. } => "alltoall",
            Self::Broadcast { .. } => "broadcast",
            Self::Barrier => "barrier",
            Self::Join => "join",
            Self::AddProcessSet { .. } => "add_process_set",
            Self::RemoveProcessSet(_) => "remove_process_set",
        }
    }
}

/// A tensor's type and shape. Its elements are contiguous, in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The type of its elements.
    pub dtype: DataType,
    /// Empty for a scalar.
    pub shape: Vec<usize>,
}

impl Layout {
    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, extent| bytes.saturating_mul(*extent))
    }
}

/// Memory that the processor can reach.
pub trait HostMemory: Send {
    /// All of it.
    fn bytes(&mut self) -> &mut [u8];
}

impl HostMemory for Vec<u8> {
    fn bytes(&mut self) -> &mut [u8] {
        self
    }
}

/// Memory on a GPU.
pub struct DeviceMemory {
    /// Where it starts.
    pub address: usize,
    /// The device's ordinal.
    pub device: u32,
    /// The framework's stream, on which the data becomes ready.
    pub stream: usize,
    /// Keeps the memory alive.
    pub owner: Box<dyn Any + Send>,
}

/// Where a tensor's elements are.
pub enum Buffer {
    /// In main memory.
    Host(Box<dyn HostMemory>),
    /// On a GPU.
    Device(DeviceMemory),
}

/// The engine holds a tensor until its operation has ended.
pub struct Tensor {
    /// Its type and shape.
    pub layout: Layout,
    /// Its elements.
    pub buffer: Buffer,
}

impl Tensor {
    /// Its elements, or nothing if they are on a device.
    pub fn host_bytes(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            Buffer::Host(memory) => memory.bytes(),
            Buffer::Device(_) => &mut [],
        }
    }

    pub(crate) fn take_owner(&mut self) -> Option<Box<dyn Any + Send>> {
        let Buffer::Device(memory) = &mut self.buffer else { return None };
        Some(std::mem::replace(&mut memory.owner, Box::new(())))
    }

    pub(crate) fn is_on_device(&self) -> bool {
        matches!(self.buffer, Buffer::Device(_))
    }
}

/// One rank's part in a collective.
pub struct Request {
    /// Among whom.
    pub set: SetId,
    /// Requests of one name and set meet. Those with no name meet in the order of submission.
    pub name: Option<String>,
    /// What to do.
    pub operation: Operation,
    /// More than one make a group, which becomes ready as a whole.
    pub tensors: Vec<Tensor>,
}

/// One tensor of the result of an allgather or an alltoall.
#[derive(Debug, PartialEq, Eq)]
pub struct Gathered {
    /// How many of its rows came from each rank.
    pub rows: Vec<usize>,
    /// Its elements, unless they are on a GPU.
    pub bytes: Vec<u8>,
    /// Its elements, if they are.
    pub on_device: Option<roundel_gpu::Buffer>,
}

/// What an operation made, besides changing its tensors.
#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    /// Nothing.
    None,
    /// One for each tensor.
    Gathered(Vec<Gathered>),
    /// The rows of each tensor that hold a result.
    Rows(Vec<Range<usize>>),
    /// The last rank to join.
    Joined(Rank),
    /// The new set.
    ProcessSet(SetId),
}

/// A finished request.
pub struct Outcome {
    /// The request's tensors, given back.
    pub tensors: Vec<Tensor>,
    /// What else it made.
    pub output: Output,
    /// If the GPU may still be at work, a stream that uses the results must wait for this.
    pub pending: Option<Arc<roundel_gpu::Event>>,
}

/// All that other ranks need to know of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) set: SetId,
    pub(crate) name: Option<String>,
    pub(crate) operation: Operation,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) on_device: bool,
    pub(crate) caller: Caller,
}

impl Signature {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_io(self, Vec::with_capacity(64))
            .ok()
            .filter(|encoded| encoded.len() <= MAX_SIGNATURE_BYTES)
            .ok_or_else(|| Error::Invalid("a request's name and shapes may take 1 MiB at most".into()))
    }
}

/// How messages name the request.
impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = self.operation.verb();
        match &self.name {
            // Frameworks put the verb in front of the user's name.
            Some(name) => {
                let own = name.strip_prefix(verb).and_then(|rest| rest.strip_prefix('.'));
                write!(formatter, "{verb} {:?}", own.unwrap_or(name))
            }
            None => write!(formatter, "unnamed {verb}"),
        }
    }
}
