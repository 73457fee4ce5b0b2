//! Collectives among some of the launcher's ranks, in a communicator that the script cannot reach.
#![expect(unsafe_code, reason = "MPI takes bare addresses, which may be a GPU's")]

use std::ffi::c_int;
use std::marker::PhantomData;

use crate::abi::{Element, Op};
use crate::calls::Collectives;
use crate::error::Result;

/// The most elements of one call, and the most bytes of a gather.
pub const MAX_COUNT: usize = c_int::MAX as usize;

/// Memory that MPI may read and write.
pub struct Memory<'a> {
    address: usize,
    bytes: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Memory<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as usize, bytes: bytes.len(), memory: PhantomData }
    }
}

impl Memory<'_> {
    /// # Safety
    /// The memory must be a GPU's that nothing else uses meanwhile, and the library must be CUDA-aware.
    pub unsafe fn on_gpu(address: usize, bytes: usize) -> Self {
        Self { address, bytes, memory: PhantomData }
    }

    /// The address and the count of each chunk that one call can take.
    fn chunks(&self, unit: usize) -> impl Iterator<Item = (usize, c_int)> {
        let max_bytes = MAX_COUNT / unit * unit;
        (0..self.bytes)
            .step_by(max_bytes)
            .map(move |at| (self.address + at, ((self.bytes - at).min(max_bytes) / unit) as c_int))
    }
}

/// Counts and displacements.
fn layout_of(lengths: &[usize]) -> [Vec<c_int>; 2] {
    let counts: Vec<_> = lengths.iter().map(|length| *length as c_int).collect();
    let starts = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
    [counts, starts]
}

/// Its calls block, and cannot be interrupted. All its ranks must make the same ones.
pub struct Communicator {
    pub(crate) calls: Box<dyn Collectives>,
    pub(crate) position: usize,
    pub(crate) size: usize,
}

impl Communicator {
    /// Reduces `data` in place.
    pub fn allreduce(&self, data: Memory<'_>, element: Element, op: Op) -> Result<()> {
        // SAFETY: each chunk lies within the memory.
        data.chunks(element.size())
            .try_for_each(|(at, count)| unsafe { self.calls.allreduce(at, count, element, op) })
    }

    /// Overwrites `data` with that of the rank at the position `root`.
    pub fn broadcast(&self, data: Memory<'_>, root: usize) -> Result<()> {
        // SAFETY: each chunk lies within the memory.
        data.chunks(1).try_for_each(|(at, count)| unsafe { self.calls.broadcast(at, count, root as c_int) })
    }

    fn check(&self, lengths: &[usize], room: usize) {
        assert!(lengths.len() == self.size && lengths.iter().sum::<usize>() <= room.min(MAX_COUNT));
    }

    /// Leaves this rank's share of the reduction at the start of `data`.
    pub fn reducescatter(
        &self,
        data: &mut [u8],
        byte_counts: &[usize],
        element: Element,
        op: Op,
    ) -> Result<()> {
        self.check(byte_counts, data.len());
        if data.is_empty() {
            return Ok(());
        }
        let counts: Vec<_> = byte_counts.iter().map(|bytes| (bytes / element.size()) as c_int).collect();
        // SAFETY: there is a count for each rank, and together they fit `data`.
        unsafe { self.calls.reducescatter(data.as_mut_ptr() as usize, &counts, element, op) }
    }

    /// Joins every rank's bytes in `output`. `lengths` may add up to [`MAX_COUNT`].
    pub fn allgather(&self, mine: &[u8], output: &mut [u8], lengths: &[usize]) -> Result<()> {
        self.check(lengths, output.len());
        // SAFETY: there is a length for each rank, and together they fit `output`.
        unsafe { self.calls.allgather(&mine[..lengths[self.position]], output, &layout_of(lengths)) }
    }

    /// Sends each rank its run of `input`, and joins what they send in `output`. `sent` and `received`
    /// may each add up to [`MAX_COUNT`].
    pub fn alltoall(
        &self,
        input: &[u8],
        sent: &[usize],
        output: &mut [u8],
        received: &[usize],
    ) -> Result<()> {
        self.check(sent, input.len());
        self.check(received, output.len());
        // SAFETY: there are lengths for each rank, and they fit both buffers.
        unsafe { self.calls.alltoall(input, &layout_of(sent), output, &layout_of(received)) }
    }
}
