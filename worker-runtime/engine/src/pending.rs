//! A request inside the engine.

use std::sync::Arc;

use roundel_gpu::Event;

use crate::allocator::OutputAllocator;
use crate::handle::Handle;
use crate::request::Signature;
use crate::tensor::Tensor;
use crate::tracker::OpId;

/// A request of this rank's, from its submission to its end.
pub(crate) struct PendingOp {
    pub(crate) signature: Signature,
    /// The signature as a round carries it. The submitting thread encodes it, to spare the progress engine.
    pub(crate) encoded: Vec<u8>,
    pub(crate) tensors: Vec<Tensor>,
    /// Tensors on a GPU hold their data once these have passed.
    pub(crate) ready: Vec<Event>,
    pub(crate) allocator: Option<Arc<dyn OutputAllocator>>,
    pub(crate) handle: Handle,
    pub(crate) op_id: OpId,
}
