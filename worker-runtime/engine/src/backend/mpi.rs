//! The two back ends on the site's MPI library: for host memory, and for GPU memory if the library is
//! CUDA-aware. Ranks still match their requests over their own links.
//!
//! MPI's calls block and cannot be aborted, so the launcher ends a job that has lost a rank.

use std::sync::Arc;

use roundel_collectives::{DataType, Mesh, Rank, ReduceOp, Reducer, Reduction};
use roundel_gpu::{Device, HostWait};
use roundel_mpi::{Communicator, Element, MAX_COUNT, Memory, Mpi, Op};
use rustc_hash::FxHashMap;

use super::collective::{Collective, CollectiveKind, Operand, Results};
use super::fusion::FusionBuffer;
use super::interface::{Backend, Context, Execution, Support};
use crate::capabilities::{Capabilities, MemoryKind, mpi_world_ranks};
use crate::error::Result;
use crate::operation::SetId;
use crate::settings::Settings;

/// MPI's names for a reduction, if it computes it as Roundel does. It may saturate short integers, and
/// drop a NaN from a minimum. Half precision is widened to float32 first.
fn translate(dtype: DataType, op: ReduceOp) -> Option<(Element, Op)> {
    let element = match dtype {
        DataType::Int32 => Element::Int32,
        DataType::Int64 => Element::Int64,
        DataType::Float16 | DataType::Bfloat16 | DataType::Float32 => Element::Float32,
        DataType::Float64 => Element::Float64,
        _ => return None,
    };
    let op = match op {
        ReduceOp::Average | ReduceOp::Sum => Op::Sum,
        ReduceOp::Product => Op::Product,
        _ if dtype.is_float() => return None,
        ReduceOp::Min => Op::Min,
        ReduceOp::Max => Op::Max,
    };
    Some((element, op))
}

/// The communicator of each process set whose tensors in one kind of memory go through MPI.
struct Communicators {
    memory: MemoryKind,
    capabilities: Arc<[Capabilities]>,
    /// `None` for a set that does not use MPI.
    by_set: FxHashMap<SetId, Option<Communicator>>,
}

impl Communicators {
    /// The global set's communicator is made at once, while the script's thread cannot be in MPI.
    fn new(memory: MemoryKind, mesh: &Mesh, capabilities: Arc<[Capabilities]>) -> Result<Self> {
        let mut communicators = Self { memory, capabilities, by_set: FxHashMap::default() };
        let everyone: Vec<_> = (0..mesh.size()).map(Rank).collect();
        communicators.connect(mesh, SetId::GLOBAL, &everyone, mesh.rank().0)?;
        Ok(communicators)
    }

    fn connect(&mut self, mesh: &Mesh, set: SetId, members: &[Rank], position: usize) -> Result<()> {
        let mut communicator = None;
        if let Some(ranks) = mpi_world_ranks(&self.capabilities, members, self.memory, mesh.spans_hosts()) {
            tracing::info!("process set {} uses MPI for {:?} memory", set.0, self.memory);
            communicator = Some(Mpi::communicator(&ranks, position)?);
        }
        self.by_set.insert(set, communicator);
        Ok(())
    }

    /// Connects the set, if this is its first collective in this kind of memory.
    fn prepare(&mut self, context: &Context<'_>, collective: &Collective<'_, '_>) -> Result<()> {
        if collective.memory() == self.memory && !self.by_set.contains_key(&collective.set) {
            self.connect(context.mesh, collective.set, context.members, context.group.position())?;
        }
        Ok(())
    }

    fn get(&self, collective: &Collective<'_, '_>) -> Option<&Communicator> {
        self.by_set.get(&collective.set)?.as_ref().filter(|_| collective.memory() == self.memory)
    }

    fn release(&mut self, set: SetId) {
        self.by_set.remove(&set);
    }
}

/// MPI on host memory. It leaves the reductions that MPI computes differently to the next back end.
pub(super) struct HostMpi {
    communicators: Communicators,
    fusion: FusionBuffer,
}

impl HostMpi {
    pub(super) fn new(mesh: &Mesh, capabilities: Arc<[Capabilities]>, settings: &Settings) -> Result<Self> {
        let communicators = Communicators::new(MemoryKind::Host, mesh, capabilities)?;
        Ok(Self { communicators, fusion: FusionBuffer::new(settings) })
    }
}

impl Backend for HostMpi {
    fn prepare(&mut self, context: &mut Context<'_>, collective: &Collective<'_, '_>) -> Result<()> {
        self.communicators.prepare(context, collective)
    }

    fn supports(&self, collective: &Collective<'_, '_>) -> Support {
        let has_call = match collective.kind {
            CollectiveKind::Allreduce { .. }
            | CollectiveKind::Reducescatter(_)
            | CollectiveKind::Broadcast { .. } => true,
            // MPI counts the bytes in an `int`.
            CollectiveKind::Allgather | CollectiveKind::Alltoall => collective.total_bytes <= MAX_COUNT,
            _ => false,
        };
        (has_call && self.communicators.get(collective).is_some()).into()
    }

    fn execute(
        &mut self,
        context: &mut Context<'_>,
        collective: &mut Collective<'_, '_>,
    ) -> Result<Execution> {
        let communicator = self.communicators.get(collective).expect("it supports only connected sets");
        let operands = std::mem::take(&mut collective.operands);
        let mut results = Results::default();
        match collective.kind {
            CollectiveKind::Allreduce { reduction, .. } | CollectiveKind::Reducescatter(reduction) => {
                for alike in operands.chunk_by_mut(|one, next| one.dtype == next.dtype) {
                    let Some((element, op)) = translate(alike[0].dtype, reduction.op) else {
                        context.delegate(&mut collective.on_host(alike))?;
                        continue;
                    };
                    let reducer = Reducer::new(alike[0].dtype, reduction, context.group.size());
                    let call = HostReduction { communicator, reducer, element, op };
                    if let CollectiveKind::Allreduce { .. } = collective.kind {
                        self.fusion.reduce(alike, |_, data| call.allreduce(data))?;
                    } else {
                        for operand in alike {
                            call.reducescatter(operand, context.group.position())?;
                        }
                    }
                }
            }
            CollectiveKind::Broadcast { root } => {
                for operand in operands {
                    communicator.broadcast(operand.buffer.host_bytes().into(), root)?;
                }
            }
            CollectiveKind::Allgather => {
                for operand in operands {
                    operand.gather_on_host(&mut results, |input, _, counts, output| {
                        communicator.allgather(input, output, counts)
                    })?;
                }
            }
            CollectiveKind::Alltoall => {
                for operand in operands {
                    operand.gather_on_host(&mut results, |input, sent, received, output| {
                        communicator.alltoall(input, sent, output, received)
                    })?;
                }
            }
            kind => unreachable!("MPI does not support {kind:?}"),
        }
        Ok(Execution::Finished(results))
    }

    fn release(&mut self, set: SetId) {
        self.communicators.release(set);
    }
}

/// A reduction of one type in host memory. MPI combines, and the reducer scales before and after.
struct HostReduction<'a> {
    communicator: &'a Communicator,
    reducer: Reducer,
    element: Element,
    op: Op,
}

impl HostReduction<'_> {
    fn allreduce(&self, data: &mut [u8]) -> Result<()> {
        let combine = |data: &mut [u8]| self.communicator.allreduce(data.into(), self.element, self.op);
        Ok(self.reducer.around(data, combine)?)
    }

    fn reducescatter(&self, operand: &mut Operand<'_>, position: usize) -> Result<()> {
        let Operand { dtype, buffer, counts, .. } = operand;
        let data = buffer.host_bytes();
        // The counts fit neither data that is widened nor, if it is too long, an `int`.
        if dtype.size() < 4 || data.len() > MAX_COUNT {
            return self.allreduce(data);
        }
        let combine = |data: &mut [u8]| {
            let scattered = self.communicator.reducescatter(data, counts, self.element, self.op);
            // MPI leaves the result at the start, and the engine wants it in this rank's own run.
            scattered.map(|()| data.copy_within(..counts[position], counts[..position].iter().sum()))
        };
        Ok(self.reducer.around(data, combine)?)
    }
}

/// MPI on GPU memory, for broadcasts and for allreduces that need no widening.
pub(super) struct CudaAwareMpi {
    communicators: Communicators,
    wait: HostWait,
}

impl CudaAwareMpi {
    pub(super) fn new(mesh: &Mesh, capabilities: Arc<[Capabilities]>, wait: HostWait) -> Result<Self> {
        Ok(Self { communicators: Communicators::new(MemoryKind::Gpu, mesh, capabilities)?, wait })
    }

    /// MPI knows no streams, so the host waits for the GPU before and after each call.
    fn run(&self, collective: &Collective<'_, '_>, ranks: usize) -> Result<()> {
        let (Some(device), Some(communicator)) = (collective.device, self.communicators.get(collective))
        else {
            unreachable!("it supports only connected sets on a GPU")
        };
        self.wait.until_ready(&collective.ready)?;
        for operand in collective.operands.iter() {
            let scale = |factor, divisor| {
                let address = operand.buffer.device_address();
                roundel_gpu::scale(device, &self.wait, operand.dtype, address, operand.bytes, factor, divisor)
            };
            match collective.kind {
                CollectiveKind::Broadcast { root } => {
                    self.call(device, operand, |memory| communicator.broadcast(memory, root))?;
                }
                CollectiveKind::Allreduce { reduction: Reduction { op, prescale, postscale }, .. }
                    if let Some((element, mpi_op)) = translate(operand.dtype, op) =>
                {
                    scale(prescale, 1)?;
                    self.call(device, operand, |memory| communicator.allreduce(memory, element, mpi_op))?;
                    scale(postscale, if op == ReduceOp::Average { ranks } else { 1 })?;
                }
                kind => unreachable!("a CUDA-aware MPI does not support {kind:?}"),
            }
        }
        Ok(())
    }

    /// Makes one call to MPI on an operand whose data is ready.
    #[expect(unsafe_code, reason = "MPI is given a GPU's addresses")]
    fn call(
        &self,
        device: &Device,
        operand: &Operand<'_>,
        call: impl FnOnce(Memory<'_>) -> roundel_mpi::Result<()>,
    ) -> Result<()> {
        // After an abort a peer may never come, and the call could not be left.
        self.wait.check()?;
        // SAFETY: the request holds the tensor, its data is ready, and every rank's library is CUDA-aware.
        let memory = unsafe { Memory::on_gpu(operand.buffer.device_address() as usize, operand.bytes) };
        Ok(device.as_current(|| call(memory))??)
    }
}

impl Backend for CudaAwareMpi {
    fn prepare(&mut self, context: &mut Context<'_>, collective: &Collective<'_, '_>) -> Result<()> {
        self.communicators.prepare(context, collective)
    }

    fn supports(&self, collective: &Collective<'_, '_>) -> Support {
        if self.communicators.get(collective).is_none() || collective.has_joined_ranks {
            return Support::No;
        }
        match collective.kind {
            CollectiveKind::Broadcast { .. } => Support::Yes,
            CollectiveKind::Allreduce { reduction, .. } => {
                let mut dtypes = collective.operands.iter().map(|operand| operand.dtype);
                dtypes.all(|dtype| dtype.size() >= 4 && translate(dtype, reduction.op).is_some()).into()
            }
            _ => Support::No,
        }
    }

    fn execute(
        &mut self,
        context: &mut Context<'_>,
        collective: &mut Collective<'_, '_>,
    ) -> Result<Execution> {
        self.run(collective, context.group.size()).inspect_err(|_| collective.leak_if_gpu_is_stuck())?;
        Ok(Execution::Finished(Results::default()))
    }

    fn release(&mut self, set: SetId) {
        self.communicators.release(set);
    }
}
