//! Turns a collective into kernels and NCCL calls on the stream.

use std::ffi::c_uint;

use roundel_collectives::{DataType, ReduceOp, Reduction};

use crate::communicators::{CommSet, Communicators};
use crate::cuda::{Buffer, Device};
use crate::error::Result;
use crate::kernels;
use crate::nccl::{Call, Communicator, abi};
use crate::poller::Poller;
use crate::ptx::Kernel;
use crate::task::{Collective, Operand};

pub(crate) struct Launcher<'a> {
    pub(crate) device: &'static Device,
    pub(crate) set: &'a CommSet<Communicator>,
    /// All of the process's, since earlier tasks may be on any of them.
    pub(crate) communicators: &'a Communicators,
    pub(crate) poller: &'a mut Poller,
    /// Scratch memory and results. On a failure they must outlive the abort.
    pub(crate) buffers: &'a mut Vec<Buffer>,
}

/// A tensor as NCCL reduces it.
#[derive(Clone, Copy)]
struct NcclArray {
    at: u64,
    count: usize,
    /// The size of an element.
    element: usize,
    kind: c_uint,
    op: c_uint,
}

impl NcclArray {
    fn slice(self, start: usize, count: usize) -> Self {
        Self { at: self.at + (start * self.element) as u64, count, ..self }
    }

    fn all_reduce(self) -> Call {
        Call::AllReduce { at: self.at, count: self.count, kind: self.kind, op: self.op }
    }

    /// The even share of the rank at `position`. Up to `size − 1` elements at the end belong to none.
    fn share(self, communicator: &Communicator) -> Self {
        let each = self.count / communicator.size;
        self.slice(each * communicator.position, each)
    }

    fn reduce_scatter(self, communicator: &Communicator) -> Call {
        let Self { at: to, count, kind, op, .. } = self.share(communicator);
        Call::ReduceScatter { from: self.at, to, count, kind, op }
    }
}

/// Where each rank's run of bytes starts, with its length and its rank's position.
fn with_offsets(counts: &[usize]) -> impl Iterator<Item = (usize, usize, usize)> {
    counts.iter().enumerate().scan(0, |end, (position, length)| {
        *end += length;
        Some((*end - length, *length, position))
    })
}

fn is_even(counts: &[usize]) -> bool {
    counts.iter().all(|count| *count == counts[0])
}

impl Launcher<'_> {
    /// When this returns, all is queued, and `buffers` holds only the results.
    pub(crate) fn launch(&mut self, collective: &Collective, operands: &[Operand]) -> Result<()> {
        let mut calls = Vec::new();
        for Operand { address: from, bytes, counts, output, .. } in operands.iter().cloned() {
            match *collective {
                Collective::Allreduce(reduction) => return self.reduce(operands, reduction, Self::allreduce),
                Collective::Reducescatter(reduction) => {
                    return self.reduce(operands, reduction, Self::reducescatter);
                }
                Collective::Broadcast(root) => calls.push(Call::Broadcast { from, to: from, bytes, root }),
                Collective::Allgather if is_even(&counts) => {
                    calls.push(Call::AllGather { from, to: self.output(output, &counts)?, bytes });
                }
                Collective::Allgather => {
                    let output = self.output(output, &counts)?;
                    let me = self.set.all.position;
                    calls.extend(with_offsets(&counts).map(|(start, bytes, root)| {
                        let to = output + start as u64;
                        Call::Broadcast { from: if root == me { from } else { to }, to, bytes, root }
                    }));
                }
                Collective::Alltoall(ref sent) => {
                    let output = self.output(output, &counts)?;
                    calls.extend(with_offsets(sent).map(|(start, bytes, peer)| Call::Send {
                        from: from + start as u64,
                        bytes,
                        peer,
                    }));
                    calls.extend(with_offsets(&counts).map(|(start, bytes, peer)| Call::Receive {
                        to: output + start as u64,
                        bytes,
                        peer,
                    }));
                }
            }
        }
        self.issue(&self.set.all, calls)
    }

    /// Where a gathered result goes: to the caller's memory, or else to a new buffer.
    fn output(&mut self, given: Option<u64>, counts: &[usize]) -> Result<u64> {
        given.map_or_else(|| self.allocate(counts.iter().sum()), Ok)
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let device = self.device;
        let wait_until_idle = || self.poller.until_stream_is_idle(device, self.communicators);
        let buffer = device.retry_if_full(wait_until_idle, || device.allocate(bytes, device.collectives))?;
        Ok(self.buffers.push_mut(buffer).address)
    }

    fn issue(&mut self, communicator: &Communicator, calls: impl IntoIterator<Item = Call>) -> Result<()> {
        let calls: Vec<_> = calls.into_iter().filter(|call| !call.is_empty()).collect();
        if calls.is_empty() {
            return Ok(());
        }
        communicator.issue(self.device, &calls)?;
        self.poller.until(|| communicator.is_idle())
    }

    /// Scales before and after `exchange`. An average of floats divides first, so that half precision
    /// does not overflow. NCCL's own would round the factor to the tensor's type, and cannot use NVLink SHARP.
    fn reduce(
        &mut self,
        operands: &[Operand],
        reduction: Reduction,
        exchange: fn(&mut Self, &[Operand], &[NcclArray]) -> Result<()>,
    ) -> Result<()> {
        let arrays =
            operands.iter().map(|operand| self.prepare(operand, reduction)).collect::<Result<Vec<_>>>()?;
        exchange(self, operands, &arrays)?;
        for (operand, array) in operands.iter().zip(arrays) {
            let kernel = if array.at == operand.address { Kernel::Scale } else { Kernel::Narrow };
            let averages = reduction.op == ReduceOp::Average && !operand.dtype.is_float();
            let divisor = if averages { self.set.all.size } else { 1 };
            kernels::launch(
                self.device,
                kernel,
                operand.dtype,
                [array.at, operand.address],
                array.count,
                reduction.postscale,
                divisor,
            )?;
        }
        self.buffers.clear();
        Ok(())
    }

    fn prepare(&mut self, operand: &Operand, reduction: Reduction) -> Result<NcclArray> {
        let op = match reduction.op {
            ReduceOp::Sum if operand.dtype == DataType::Bool => abi::MAX,
            ReduceOp::Product if operand.dtype == DataType::Bool => abi::MIN,
            ReduceOp::Average | ReduceOp::Sum => abi::SUM,
            ReduceOp::Product => abi::PRODUCT,
            ReduceOp::Min => abi::MIN,
            ReduceOp::Max => abi::MAX,
        };
        let kind = match operand.dtype {
            DataType::Bool | DataType::Uint8 => abi::UINT8,
            DataType::Int8 => abi::INT8,
            DataType::Uint16 | DataType::Int16 | DataType::Int32 => abi::INT32,
            DataType::Int64 => abi::INT64,
            DataType::Float16 => abi::FLOAT16,
            DataType::Bfloat16 => abi::BFLOAT16,
            DataType::Float32 => abi::FLOAT32,
            DataType::Float64 => abi::FLOAT64,
        };
        let count = operand.bytes / operand.dtype.size();
        let (kernel, at, element) = match operand.dtype {
            DataType::Uint16 | DataType::Int16 => (Kernel::Widen, self.allocate(4 * count)?, 4),
            _ => (Kernel::Scale, operand.address, operand.dtype.size()),
        };
        let averages = reduction.op == ReduceOp::Average && operand.dtype.is_float();
        let factor = reduction.prescale / if averages { self.set.all.size as f64 } else { 1.0 };
        kernels::launch(self.device, kernel, operand.dtype, [operand.address, at], count, factor, 1)?;
        Ok(NcclArray { at, count, element, kind, op })
    }

    fn allreduce(&mut self, operands: &[Operand], arrays: &[NcclArray]) -> Result<()> {
        let CommSet { all, levels } = self.set;
        let Some([local, cross]) = levels else {
            for Operand { lasting, address, bytes, .. } in operands {
                lasting.iter().try_for_each(|memory| all.register(memory, *address, *bytes))?;
            }
            return self.issue(all, arrays.iter().map(|array| array.all_reduce()));
        };
        let gather = |array: &NcclArray| {
            let share = array.share(local);
            Call::AllGather { from: share.at, to: array.at, bytes: share.count * share.element }
        };
        let remainder = |array: &NcclArray| {
            let count = array.count % local.size;
            array.slice(array.count - count, count).all_reduce()
        };
        self.issue(local, arrays.iter().map(|array| array.reduce_scatter(local)))?;
        self.issue(cross, arrays.iter().map(|array| array.share(local).all_reduce()))?;
        self.issue(local, arrays.iter().map(gather))?;
        self.issue(all, arrays.iter().map(remainder))
    }

    fn reducescatter(&mut self, operands: &[Operand], arrays: &[NcclArray]) -> Result<()> {
        let all = &self.set.all;
        let mut calls = Vec::new();
        for (Operand { counts, dtype, .. }, array) in operands.iter().zip(arrays) {
            if is_even(counts) {
                calls.push(array.reduce_scatter(all));
                continue;
            }
            calls.extend(with_offsets(counts).map(|(start, bytes, root)| {
                let NcclArray { at, count, kind, op, .. } =
                    array.slice(start / dtype.size(), bytes / dtype.size());
                Call::Reduce { at, count, kind, op, root }
            }));
        }
        self.issue(all, calls)
    }
}
