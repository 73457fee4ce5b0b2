//! Turns a collective into kernels and NCCL calls on the stream.

use std::ffi::c_uint;

use roundel_collectives::{DataType, ReduceOp, Reduction};

use crate::kernels::Kernel;
use crate::nccl::{Call, Communicator, abi};
use crate::watch::Watch;
use crate::worker::Teams;
use crate::{Buffer, Collective, Device, Part, Result, Team};

pub(crate) struct Launcher<'a> {
    pub(crate) device: &'static Device,
    pub(crate) team: &'a Team<Communicator>,
    /// All of the process's, since earlier tasks may be on any of them.
    pub(crate) teams: &'a Teams,
    pub(crate) watch: &'a mut Watch,
    /// Scratch memory and results. On a failure they must outlive the abort.
    pub(crate) buffers: &'a mut Vec<Buffer>,
}

/// A tensor as NCCL reduces it.
#[derive(Clone, Copy)]
struct Operand {
    at: u64,
    count: usize,
    element: usize,
    kind: c_uint,
    op: c_uint,
}

impl Operand {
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

/// Where each share starts, with its length and its rank's position.
fn laid_out(shares: &[usize]) -> impl Iterator<Item = (usize, usize, usize)> {
    shares.iter().enumerate().scan(0, |end, (position, length)| {
        *end += length;
        Some((*end - length, *length, position))
    })
}

fn is_even(shares: &[usize]) -> bool {
    shares.iter().all(|share| *share == shares[0])
}

impl Launcher<'_> {
    /// When this returns, all is queued, and `buffers` holds only the results.
    pub(crate) fn launch(&mut self, collective: &Collective, parts: &[Part]) -> Result<()> {
        let mut calls = Vec::new();
        for Part { address: from, bytes, shares, output, .. } in parts.iter().cloned() {
            match *collective {
                Collective::Allreduce(reduction) => return self.reduce(parts, reduction, Self::allreduce),
                Collective::Reducescatter(reduction) => {
                    return self.reduce(parts, reduction, Self::reducescatter);
                }
                Collective::Broadcast(root) => calls.push(Call::Broadcast { from, to: from, bytes, root }),
                Collective::Allgather if is_even(&shares) => {
                    calls.push(Call::AllGather { from, to: self.output(output, &shares)?, bytes });
                }
                Collective::Allgather => {
                    let (output, me) = (self.output(output, &shares)?, self.team.all.position);
                    calls.extend(laid_out(&shares).map(|(start, bytes, root)| {
                        let to = output + start as u64;
                        Call::Broadcast { from: if root == me { from } else { to }, to, bytes, root }
                    }));
                }
                Collective::Alltoall(ref sent) => {
                    let output = self.output(output, &shares)?;
                    calls.extend(laid_out(sent).map(|(start, bytes, peer)| Call::Send {
                        from: from + start as u64,
                        bytes,
                        peer,
                    }));
                    calls.extend(laid_out(&shares).map(|(start, bytes, peer)| Call::Receive {
                        to: output + start as u64,
                        bytes,
                        peer,
                    }));
                }
            }
        }
        self.issue(&self.team.all, calls)
    }

    fn output(&mut self, given: Option<u64>, shares: &[usize]) -> Result<u64> {
        given.map_or_else(|| self.allocate(shares.iter().sum()), Ok)
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let device = self.device;
        let come_to_rest = || self.watch.until_at_rest(device, self.teams);
        let buffer = device.with_room(come_to_rest, || device.allocate(bytes, device.collectives))?;
        Ok(self.buffers.push_mut(buffer).address)
    }

    fn issue(&mut self, communicator: &Communicator, calls: impl IntoIterator<Item = Call>) -> Result<()> {
        let calls: Vec<_> = calls.into_iter().filter(|call| !call.is_empty()).collect();
        if calls.is_empty() {
            return Ok(());
        }
        communicator.issue(self.device, &calls)?;
        self.watch.until(|| communicator.is_idle())
    }

    /// Scales before and after `exchange`. An average of floats divides first, so that half precision
    /// does not overflow. NCCL's own would round the factor to the tensor's type, and cannot use NVLink SHARP.
    fn reduce(
        &mut self,
        parts: &[Part],
        reduction: Reduction,
        exchange: fn(&mut Self, &[Part], &[Operand]) -> Result<()>,
    ) -> Result<()> {
        let operands = parts.iter().map(|part| self.prepare(part, reduction)).collect::<Result<Vec<_>>>()?;
        exchange(self, parts, &operands)?;
        for (part, operand) in parts.iter().zip(operands) {
            let kernel = if operand.at == part.address { Kernel::Scale } else { Kernel::Narrow };
            let averages = reduction.op == ReduceOp::Average && !part.dtype.is_float();
            let divisor = if averages { self.team.all.size } else { 1 };
            kernel.launch(
                self.device,
                part.dtype,
                [operand.at, part.address],
                operand.count,
                reduction.postscale,
                divisor,
            )?;
        }
        self.buffers.clear();
        Ok(())
    }

    fn prepare(&mut self, part: &Part, reduction: Reduction) -> Result<Operand> {
        let op = match reduction.op {
            ReduceOp::Sum if part.dtype == DataType::Bool => abi::MAX,
            ReduceOp::Product if part.dtype == DataType::Bool => abi::MIN,
            ReduceOp::Average | ReduceOp::Sum => abi::SUM,
            ReduceOp::Product => abi::PRODUCT,
            ReduceOp::Min => abi::MIN,
            ReduceOp::Max => abi::MAX,
        };
        let kind = match part.dtype {
            DataType::Bool | DataType::Uint8 => abi::UINT8,
            DataType::Int8 => abi::INT8,
            DataType::Uint16 | DataType::Int16 | DataType::Int32 => abi::INT32,
            DataType::Int64 => abi::INT64,
            DataType::Float16 => abi::FLOAT16,
            DataType::Bfloat16 => abi::BFLOAT16,
            DataType::Float32 => abi::FLOAT32,
            DataType::Float64 => abi::FLOAT64,
        };
        let count = part.bytes / part.dtype.size();
        let (kernel, at, element) = match part.dtype {
            DataType::Uint16 | DataType::Int16 => (Kernel::Widen, self.allocate(4 * count)?, 4),
            _ => (Kernel::Scale, part.address, part.dtype.size()),
        };
        let averages = reduction.op == ReduceOp::Average && part.dtype.is_float();
        let factor = reduction.prescale / if averages { self.team.all.size as f64 } else { 1.0 };
        kernel.launch(self.device, part.dtype, [part.address, at], count, factor, 1)?;
        Ok(Operand { at, count, element, kind, op })
    }

    fn allreduce(&mut self, _: &[Part], operands: &[Operand]) -> Result<()> {
        let Team { all, levels } = self.team;
        let Some([local, cross]) = levels else {
            return self.issue(all, operands.iter().map(|operand| operand.all_reduce()));
        };
        let gather = |operand: &Operand| {
            let share = operand.share(local);
            Call::AllGather { from: share.at, to: operand.at, bytes: share.count * share.element }
        };
        let remainder = |operand: &Operand| {
            let count = operand.count % local.size;
            operand.slice(operand.count - count, count).all_reduce()
        };
        self.issue(local, operands.iter().map(|operand| operand.reduce_scatter(local)))?;
        self.issue(cross, operands.iter().map(|operand| operand.share(local).all_reduce()))?;
        self.issue(local, operands.iter().map(gather))?;
        self.issue(all, operands.iter().map(remainder))
    }

    fn reducescatter(&mut self, parts: &[Part], operands: &[Operand]) -> Result<()> {
        let (all, mut calls) = (&self.team.all, Vec::new());
        for (Part { shares, dtype, .. }, operand) in parts.iter().zip(operands) {
            if is_even(shares) {
                calls.push(operand.reduce_scatter(all));
                continue;
            }
            calls.extend(laid_out(shares).map(|(start, bytes, root)| {
                let Operand { at, count, kind, op, .. } =
                    operand.slice(start / dtype.size(), bytes / dtype.size());
                Call::Reduce { at, count, kind, op, root }
            }));
        }
        self.issue(all, calls)
    }
}
