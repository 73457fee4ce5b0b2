//! What a request can ask for.

use roundel_collectives::{DataType, Rank, ReduceOp, Reduction};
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
    /// Reduce each tensor in place, but only in this rank's own run of its rows. The rest is spoilt.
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

    /// Whether it joins rows from all ranks into new tensors. The ranks' tensors may then differ in their
    /// first dimension.
    pub(crate) fn gathers_rows(&self) -> bool {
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
