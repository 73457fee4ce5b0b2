//! What a back end is given, and what it gives back.

use std::any::Any;
use std::sync::Arc;

use roundel_collectives::{DataType, Reduction};
use roundel_gpu::{Device, Event};

use crate::capabilities::MemoryKind;
use crate::operation::SetId;
use crate::tensor::Buffer;

/// What to do with each operand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CollectiveKind {
    /// In place. With `wire`, a back end may send float32 as that type of half precision.
    Allreduce { reduction: Reduction, wire: Option<DataType> },
    /// In place, after each run of `block_size` neighbouring ranks has been averaged.
    Adasum { prescale: f64, postscale: f64, block_size: usize },
    /// In place, but only this rank's run of the operand holds the result.
    Reducescatter(Reduction),
    /// In place, from the rank at the position `root` of the group.
    Broadcast { root: usize },
    /// Into the operand's output.
    Allgather,
    /// Into the operand's output.
    Alltoall,
}

/// One tensor of a collective.
pub(crate) struct Operand<'m> {
    pub(crate) dtype: DataType,
    /// The length of `buffer`.
    pub(crate) bytes: usize,
    pub(crate) buffer: &'m mut Buffer,
    /// For each rank, the bytes that it gives to this rank's result. In a reducescatter, those that it gets.
    pub(crate) counts: Vec<usize>,
    /// In an alltoall, the bytes that go to each rank.
    pub(crate) send_counts: Vec<usize>,
    /// Where the result of an allgather or an alltoall goes. Without it the back end makes a [`NewBuffer`].
    pub(crate) output: Option<&'m mut Buffer>,
}

impl Operand<'_> {
    /// Has `gather` fill this operand's result in host memory: its output, or else a new buffer in `results`.
    /// `gather` gets the input, the send counts, the counts and the result.
    pub(crate) fn gather_on_host<E>(
        &mut self,
        results: &mut Results,
        gather: impl FnOnce(&[u8], &[usize], &[usize], &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Self { buffer, counts, send_counts, output, .. } = self;
        if let Some(output) = output {
            return gather(buffer.host_bytes(), send_counts, counts, output.host_bytes());
        }
        let mut result = vec![0; counts.iter().sum()];
        gather(buffer.host_bytes(), send_counts, counts, &mut result)?;
        results.new_buffers.push(NewBuffer::Host(result));
        Ok(())
    }
}

/// One or more tensors that the ranks of a process set all work on now. A back end must decide whether
/// it supports one from facts that are equal on all those ranks.
pub(crate) struct Collective<'a, 'm> {
    pub(crate) set: SetId,
    pub(crate) kind: CollectiveKind,
    pub(crate) operands: &'a mut [Operand<'m>],
    /// The GPU that holds all operands and outputs, or `None` for host memory.
    pub(crate) device: Option<&'static Device>,
    /// On a GPU, the operands and outputs may be used once these have passed.
    pub(crate) ready: Vec<Event>,
    /// Whether some rank has joined. Its zeros are in host memory, wherever the others' tensors are.
    pub(crate) has_joined_ranks: bool,
    /// In an allgather or an alltoall, the size of all ranks' operands together.
    pub(crate) total_bytes: usize,
}

impl Collective<'_, '_> {
    pub(crate) fn memory(&self) -> MemoryKind {
        if self.device.is_some() { MemoryKind::Gpu } else { MemoryKind::Host }
    }

    /// Whether it is to be captured in a CUDA graph. Then no thread may wait for the GPU.
    pub(crate) fn is_captured(&self) -> bool {
        self.ready.iter().any(Event::is_captured)
    }

    /// The same collective on other operands, which are in host memory.
    pub(crate) fn on_host<'a, 'm>(&self, operands: &'a mut [Operand<'m>]) -> Collective<'a, 'm> {
        let Self { set, kind, has_joined_ranks, total_bytes, .. } = *self;
        Collective { set, kind, operands, device: None, ready: Vec::new(), has_joined_ranks, total_bytes }
    }

    /// Takes what keeps its GPU memory alive, for work that outlasts the call to the back end.
    pub(crate) fn take_owners(&mut self) -> Vec<Box<dyn Any + Send>> {
        let mut owners = Vec::new();
        for Operand { buffer, output, .. } in self.operands.iter_mut() {
            owners.extend(buffer.take_owner());
            owners.extend(output.as_mut().and_then(|output| output.take_owner()));
        }
        owners
    }

    /// Call this after a failure. A stuck GPU may yet use the memory, so it must never be freed.
    pub(crate) fn leak_if_gpu_is_stuck(&mut self) {
        if self.device.is_some_and(Device::is_stuck) {
            std::mem::forget((self.take_owners(), std::mem::take(&mut self.ready)));
        }
    }
}

/// A result in memory that the back end has allocated.
pub(crate) enum NewBuffer {
    Host(Vec<u8>),
    Device(roundel_gpu::Buffer),
}

/// What a collective has made, besides changing its operands and outputs.
#[derive(Default)]
pub(crate) struct Results {
    /// In an allgather or an alltoall, one for each operand that has no output.
    pub(crate) new_buffers: Vec<NewBuffer>,
    /// If the GPU may still be at work, whoever uses the results must come after this.
    pub(crate) pending: Option<Arc<Event>>,
}
