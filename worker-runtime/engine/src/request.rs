//! A request, what other ranks hear of it, and its outcome.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use roundel_collectives::Rank;
use serde::{Deserialize, Serialize};

use crate::allocator::OutputAllocator;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::operation::{Operation, SetId};
use crate::tensor::{Layout, Tensor};

/// The limit on a request's name and shapes, as they are encoded.
const MAX_SIGNATURE_BYTES: usize = 1 << 20;

/// One rank's part in a collective.
pub struct Request {
    /// Among whom.
    pub set: SetId,
    /// Requests of one name and set are matched. Those with no name are matched in the order of submission.
    pub name: Option<String>,
    /// What to do.
    pub operation: Operation,
    /// More than one make a group, which becomes ready as a whole.
    pub tensors: Vec<Tensor>,
    /// Gives the memory for the results of an allgather or an alltoall, in the engine's place. Other
    /// operations never call it. The ranks need not agree on whether they use one.
    pub allocator: Option<Arc<dyn OutputAllocator>>,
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

/// All that other ranks need to know of a request. The parameters let the fast path encode one that
/// borrows its name and shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signature<Name = String, Layouts = Vec<Layout>> {
    pub(crate) set: SetId,
    pub(crate) name: Option<Name>,
    pub(crate) operation: Operation,
    pub(crate) layouts: Layouts,
    pub(crate) on_device: bool,
    /// Whether it is to be captured in a CUDA graph, and not to run now.
    pub(crate) is_captured: bool,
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
