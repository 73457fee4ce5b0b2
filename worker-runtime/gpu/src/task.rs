//! What the back end is asked to do.

use std::any::Any;
use std::sync::Arc;

use roundel_collectives::{DataType, Reduction};

use crate::nccl::abi::UniqueId;
use crate::{Buffer, Event, Result};

/// This rank's place in one communicator.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    /// The same on all its ranks.
    pub id: UniqueId,
    /// This rank's index among them.
    pub position: usize,
    /// How many they are.
    pub size: usize,
}

/// The communicators of one process set.
#[derive(Clone, Copy, Debug)]
pub struct Team<T> {
    /// All its ranks.
    pub all: T,
    /// For a hierarchical allreduce: the ranks of this worker, and those with this slot in each worker.
    pub levels: Option<[T; 2]>,
}

impl<T> Team<T> {
    pub(crate) fn each(&self) -> impl Iterator<Item = &T> {
        [&self.all].into_iter().chain(self.levels.iter().flatten())
    }

    pub(crate) fn into_each(self) -> impl Iterator<Item = T> {
        [self.all].into_iter().chain(self.levels.into_iter().flatten())
    }
}

/// What to do with each of a task's tensors.
#[derive(Clone, Debug)]
pub enum Collective {
    /// In place.
    Allreduce(Reduction),
    /// In place, but only this rank's share holds the result.
    Reducescatter(Reduction),
    /// In place, from the rank at this position.
    Broadcast(usize),
    /// Into a new buffer.
    Allgather,
    /// Into a new buffer. It holds the bytes to send to each rank.
    Alltoall(Vec<usize>),
}

/// One tensor.
#[derive(Clone, Debug)]
pub struct Part {
    /// Where it starts.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: DataType,
    /// The bytes of the result that each rank gives, or in a reducescatter gets.
    pub shares: Vec<usize>,
    /// Where the result of an allgather or an alltoall goes, if not to a new buffer.
    pub output: Option<u64>,
}

/// A task's outcome.
pub struct Finished {
    /// The new buffers, if the collective makes any.
    pub outputs: Vec<Buffer>,
    /// If the GPU may still be at work, whoever uses the results must come after this.
    pub pending: Option<Arc<Event>>,
}

/// Tensors that go to NCCL as one group.
pub struct Task {
    /// Which process set's communicators to use.
    pub team: usize,
    /// What to do.
    pub collective: Collective,
    /// With what.
    pub parts: Vec<Part>,
    /// The tensors hold their data once these have passed.
    pub ready: Vec<Event>,
    /// Keeps the tensors' memory alive. It is dropped once the GPU is done with them.
    pub owners: Box<dyn Any + Send>,
}

/// Gets a task's outcome, exactly once.
pub type Finish = Box<dyn FnOnce(Result<Finished>) + Send>;
