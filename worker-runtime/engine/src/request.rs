use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use roundel_collectives::{DataType, Rank, ReduceOp, Reduction};
use serde::{Deserialize, Serialize};

use crate::allocator::{OutputAllocator, SharedAllocator};
use crate::caller::Caller;
use crate::{Error, Layout, Result, Tensor};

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
    /// What [`Request::with_allocator`] makes. Other ranks hear only of the operation inside.
    #[serde(skip)]
    WithAllocator(Box<Self>, SharedAllocator),
}

impl Operation {
    /// Separates what other ranks hear from this rank's allocator.
    pub(crate) fn split_allocator(self) -> (Self, Option<SharedAllocator>) {
        match self {
            Self::WithAllocator(operation, allocator) => (operation.split_allocator().0, Some(allocator)),
            operation => (operation, None),
        }
    }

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
            Self::WithAllocator(operation, _) => operation.verb(),
        }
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

impl Request {
    /// Has the results of an allgather or an alltoall written to memory from `allocator`. Other
    /// operations never call it. The ranks need not agree on whether they use one.
    #[must_use]
    pub fn with_allocator(self, allocator: Arc<dyn OutputAllocator>) -> Self {
        let operation = Operation::WithAllocator(Box::new(self.operation), SharedAllocator(allocator));
        Self { operation, ..self }
    }
}

/// One tensor of the result of an allgather or an alltoall. If the request had an allocator, the
/// elements are in its memory, and only `rows` is filled in.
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
