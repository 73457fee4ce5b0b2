use std::any::Any;
use std::fmt;

use roundel_collectives::{DataType, Rank, Reduction};
use serde::{Deserialize, Serialize};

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
}

impl Operation {
    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::Allreduce(_) => "allreduce",
            Self::Allgather => "allgather",
            Self::Broadcast { .. } => "broadcast",
            Self::Barrier => "barrier",
            Self::Join => "join",
            Self::AddProcessSet { .. } => "add_process_set",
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

/// One tensor of an allgather's result.
#[derive(Debug, PartialEq, Eq)]
pub struct Gathered {
    /// Its first dimension.
    pub rows: usize,
    /// Its elements.
    pub bytes: Vec<u8>,
}

/// What an operation made, besides changing its tensors.
#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    /// Nothing.
    None,
    /// One for each tensor.
    Gathered(Vec<Gathered>),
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
}

/// All that other ranks need to know of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub(crate) set: SetId,
    pub(crate) name: Option<String>,
    pub(crate) operation: Operation,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) on_device: bool,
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
