//! Results of allgather and alltoall in memory that the framework allocates.

use crate::error::AllocationError;
use crate::tensor::{Buffer, Layout};

/// Allocates the results of one allgather or alltoall, whose sizes are known only when all ranks have
/// submitted it. A [`Request`](crate::Request) may carry one.
///
/// **Results.** The engine fills each buffer and then drops it, so the allocator keeps its own
/// reference to the tensor that it has made. The request's [`Gathered`](crate::Gathered) then holds only
/// `rows`. On a GPU the engine writes after the work that is queued on the buffer's `stream`, and a
/// reader must wait for the outcome's `pending` event, as for any result.
///
/// **Threads.** It is called on the thread that makes progress at that moment: `roundel-engine`, or any
/// thread that is waiting for some request of this engine. No lock is held that submitting, polling or
/// waiting needs, so it may block on a lock of its own such as the GIL. In return, no thread may hold
/// that lock while it waits for a request, or shuts down or drops the engine. No collective advances
/// during the call, so it must not wait for one.
///
/// **Failure.** The other ranks have already begun the collective. So an error, or a buffer of the wrong
/// size or device, stops this engine with [`Error::Allocation`](crate::Error::Allocation) and closes its
/// links, and the other ranks fail with [`Error::PeerLost`](crate::Error::PeerLost).
pub trait OutputAllocator: Send + Sync {
    /// Memory of `layout.bytes()` bytes for the result of the request's tensor `index`. `device` is the
    /// ordinal of that tensor's GPU, or `None` for host memory. The contents need not be initialised to
    /// anything in particular.
    fn allocate(&self, index: usize, layout: &Layout, device: Option<u32>)
    -> Result<Buffer, AllocationError>;
}

/// Allocates, and checks the buffer as far as that can be done: GPU memory does not tell its size.
pub(crate) fn allocate_checked(
    allocator: &dyn OutputAllocator,
    index: usize,
    layout: &Layout,
    device: Option<u32>,
) -> Result<Buffer, AllocationError> {
    let mut buffer = allocator.allocate(index, layout, device)?;
    if buffer.device() != device || (device.is_none() && buffer.host_bytes().len() != layout.bytes()) {
        return Err(AllocationError::Other(format!(
            "it needs {} of the shape {:?}, on the input's device.",
            layout.dtype, layout.shape
        )));
    }
    Ok(buffer)
}
