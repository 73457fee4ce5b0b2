//! What the NCCL thread is asked to do.

use std::any::Any;
use std::sync::Arc;

use roundel_collectives::{DataType, Reduction};

use crate::cuda::{Buffer, Event};
use crate::error::Result;

/// What to do with each of a task's tensors.
#[derive(Clone, Debug)]
pub enum Collective {
    /// In place.
    Allreduce(Reduction),
    /// In place, but only this rank's share holds the result.
    Reducescatter(Reduction),
    /// In place, from the rank at this position.
    Broadcast(usize),
    /// Into each operand's output.
    Allgather,
    /// Into the operand's output. It holds the bytes to send to each rank.
    Alltoall(Vec<usize>),
}

/// One tensor of a task.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Where it starts.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: DataType,
    /// The bytes of the result that each rank gives, or in a reducescatter gets.
    pub counts: Vec<usize>,
    /// Where the result of an allgather or an alltoall goes, if not to a new buffer.
    pub output: Option<u64>,
    /// Set if all ranks will use this same memory for many collectives, so that it is worth registering.
    pub lasting: Option<LastingMemory>,
}

/// Keeps a buffer alive. NCCL's thread holds a clone while that is registered, and lets go once it is the last.
pub type LastingMemory = Arc<dyn Any + Send + Sync>;

/// A task's outcome.
pub struct Finished {
    /// The results of an allgather or an alltoall, for the operands that named no output.
    pub outputs: Vec<Buffer>,
    /// If the GPU may still be at work, whoever uses the results must come after this.
    pub pending: Option<Arc<Event>>,
}

/// Tensors that go to NCCL as one group.
pub struct Task {
    /// Which process set's communicators to use.
    pub set: usize,
    /// What to do.
    pub collective: Collective,
    /// With what.
    pub operands: Vec<Operand>,
    /// The tensors hold their data once these have passed.
    pub ready: Vec<Event>,
    /// Keeps the tensors' memory alive. It is dropped once the GPU is done with them.
    pub owners: Box<dyn Any + Send>,
}

/// Gets a task's outcome, exactly once.
pub type Completion = Box<dyn FnOnce(Result<Finished>) + Send>;
