//! The back end on the site's MPI library. Ranks still match their requests over their own links.

use std::io::Write;
use std::sync::{Arc, Once};

use roundel_collectives::{DataType, Group, Mesh, ReduceOp, Reducer, Reduction};
use roundel_mpi::{Communicator, Element, MOST_COUNT, Mpi, Op, Span};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::driver::Job;
use crate::matcher::Meeting;
use crate::{Buffer, Error, Operation, Result, SetId, census};

const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// What a rank says of its MPI.
#[derive(Serialize, Deserialize)]
struct Offer {
    world_rank: usize,
    /// What HOROVOD_CPU_OPERATIONS says, if it is set.
    is_wanted: Option<bool>,
    has_rdma: bool,
    is_cuda_aware: bool,
    is_wanted_on_gpus: bool,
    lacks_nccl: bool,
}

fn names_mpi(variable: &str) -> Option<bool> {
    let value = std::env::var(variable).ok().filter(|value| !value.trim().is_empty())?;
    Some(value.trim().eq_ignore_ascii_case("mpi"))
}

/// Each process set's communicator, or that it has none.
#[derive(Default)]
pub(crate) struct Teams(FxHashMap<SetId, Option<Arc<Team>>>);

impl Teams {
    /// A set's first collective settles this. The global set's is in `init`.
    pub(crate) fn of(&mut self, mesh: &mut Mesh, group: Group<'_>, set: SetId) -> Result<Option<Arc<Team>>> {
        if let Some(known) = self.0.get(&set) {
            return Ok(known.clone());
        }
        let team = Team::form(mesh, group)?.map(Arc::new);
        Ok(self.0.entry(set).or_insert(team).clone())
    }

    pub(crate) fn release(&mut self, set: SetId) {
        self.0.remove(&set);
    }
}

pub(crate) struct Team {
    communicator: Communicator,
    size: usize,
    pub(crate) takes_host_memory: bool,
    takes_gpu_memory: bool,
}

/// What MPI computes as Roundel does. It may saturate short integers, and drop a NaN from a minimum.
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

impl Team {
    fn form(mesh: &mut Mesh, group: Group<'_>) -> Result<Option<Self>> {
        let is_wanted = names_mpi("HOROVOD_CPU_OPERATIONS");
        // The launcher is the same for all ranks, so either all have an MPI or none has.
        let Some((world_rank, is_cuda_aware)) = Mpi::running()? else {
            if is_wanted == Some(true) && mesh.rank().0 == 0 && mesh.size() > 1 {
                static WARNED: Once = Once::new();
                let warning = "roundel: HOROVOD_CPU_OPERATIONS is mpi, but mpirun did not start the script, so MPI is not used.";
                WARNED.call_once(|| _ = writeln!(std::io::stderr(), "{warning}"));
            }
            return Ok(None);
        };
        let has_nccl = || roundel_gpu::driver_version().and_then(|_| roundel_gpu::nccl::library()).is_ok();
        let mine = Offer {
            world_rank,
            is_wanted,
            is_cuda_aware,
            has_rdma: std::fs::read_dir(RDMA_DEVICES).is_ok_and(|mut devices| devices.next().is_some()),
            is_wanted_on_gpus: names_mpi("HOROVOD_GPU_OPERATIONS") == Some(true),
            lacks_nccl: is_cuda_aware && !has_nccl(),
        };
        let offers = census::exchange(mesh, group, &mine)?;
        let asked = offers.iter().find_map(|offer| offer.is_wanted);
        let takes_host_memory =
            asked.unwrap_or(mesh.spans_hosts() && offers.iter().all(|offer| offer.has_rdma));
        let takes_gpu_memory = offers.iter().all(|offer| offer.is_cuda_aware)
            && offers.iter().any(|offer| offer.is_wanted_on_gpus || (takes_host_memory && offer.lacks_nccl));
        if !takes_host_memory && !takes_gpu_memory {
            return Ok(None);
        }
        let ranks: Vec<_> = offers.iter().map(|offer| offer.world_rank).collect();
        let communicator = Mpi::communicator(&ranks, group.position())?;
        Ok(Some(Self { communicator, size: group.size(), takes_host_memory, takes_gpu_memory }))
    }

    /// Each of these gives `None` for what is left to Roundel's own links. All ranks decide alike.
    pub(crate) fn allreduce(
        &self,
        dtype: DataType,
        reduction: Reduction,
        data: &mut [u8],
    ) -> Option<Result<()>> {
        let ((element, op), reducer) =
            (translate(dtype, reduction.op)?, Reducer::new(dtype, reduction, self.size));
        let combine = |data: &mut [u8]| self.communicator.allreduce(data.into(), element, op);
        Some(reducer.around(data, combine).map_err(Error::from))
    }

    pub(crate) fn reducescatter(
        &self,
        dtype: DataType,
        reduction: Reduction,
        data: &mut [u8],
        shares: &[usize],
        position: usize,
    ) -> Option<Result<()>> {
        if dtype.size() < 4 || data.len() > MOST_COUNT {
            return self.allreduce(dtype, reduction, data);
        }
        let ((element, op), reducer) =
            (translate(dtype, reduction.op)?, Reducer::new(dtype, reduction, self.size));
        let combine = |data: &mut [u8]| {
            let scattered = self.communicator.reducescatter(data, shares, element, op);
            scattered.map(|()| data.copy_within(..shares[position], shares[..position].iter().sum()))
        };
        Some(reducer.around(data, combine).map_err(Error::from))
    }

    pub(crate) fn broadcast(&self, root: usize, data: &mut [u8]) -> Result<()> {
        Ok(self.communicator.broadcast(data.into(), root)?)
    }

    /// For an allgather or an alltoall, whose bytes MPI counts in an `int`.
    pub(crate) fn gatherer(&self, meeting: &Meeting<Job>) -> Option<&Communicator> {
        let layouts = meeting.attendees().flat_map(|(_, submission)| &submission.signature.layouts);
        (layouts.map(|layout| layout.bytes()).sum::<usize>() <= MOST_COUNT).then_some(&self.communicator)
    }

    /// Whether these meetings' GPU tensors can go to the library as they are.
    pub(crate) fn passes_through(&self, meetings: &[Meeting<Job>]) -> bool {
        let fits = |meeting: &Meeting<Job>| match meeting.signature.operation {
            Operation::Broadcast { .. } => true,
            Operation::Allreduce(reduction) => {
                let mut types = meeting.signature.layouts.iter().map(|layout| layout.dtype);
                !meeting.has_stand_ins()
                    && types.all(|dtype| dtype.size() >= 4 && translate(dtype, reduction.op).is_some())
            }
            _ => false,
        };
        self.takes_gpu_memory && meetings.iter().all(fits)
    }

    /// MPI knows no streams, so the host waits before and after each call.
    #[expect(unsafe_code, reason = "MPI is given a GPU's addresses")]
    pub(crate) fn run_on_gpu(&self, meeting: &mut Meeting<Job>) -> Result<()> {
        let Some(Job { signature, tensors, ready, .. }) = &meeting.own else { return Ok(()) };
        let Some(device) = ready.first().map(roundel_gpu::Event::device) else { return Ok(()) };
        ready.iter().try_for_each(roundel_gpu::Event::wait)?;
        for tensor in tensors {
            let Buffer::Device(memory) = &tensor.buffer else { continue };
            let (dtype, bytes) = (tensor.layout.dtype, tensor.layout.bytes());
            // SAFETY: the job holds the tensor, its data is ready, and `passes_through` has asked the library.
            let span = unsafe { Span::on_gpu(memory.address, bytes) };
            let scale = |factor, divisor| device.scale(dtype, memory.address as u64, bytes, factor, divisor);
            match signature.operation {
                Operation::Broadcast { root } => {
                    let root = meeting.members.partition_point(|member| *member < root);
                    device.as_current(|| self.communicator.broadcast(span, root))??;
                }
                Operation::Allreduce(reduction)
                    if let Some((element, op)) = translate(dtype, reduction.op) =>
                {
                    scale(reduction.prescale, 1)?;
                    device.as_current(|| self.communicator.allreduce(span, element, op))??;
                    scale(
                        reduction.postscale,
                        if reduction.op == ReduceOp::Average { self.size } else { 1 },
                    )?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
