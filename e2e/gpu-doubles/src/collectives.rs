//! What each of NCCL's calls reads, writes and computes.

use roundel_collectives::{DataType, ReduceOp, Reducer};

use crate::endpoint::Endpoint;
use crate::ffi::violation;
use crate::machine::{Region, read, write};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce(ReduceOp),
    Reduce(ReduceOp, usize),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast(usize),
    Send(usize),
    Receive(usize),
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub count: usize,
    pub dtype: DataType,
}

/// NCCL multiplies by 1/n as a number of the tensor's type. Then it sums.
fn round_as_nccl_averages(input: &mut [u8], size: usize) {
    let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    let narrow = |value: f32| ((value.to_bits() + 0x8000) >> 16) as u16;
    let factor = widen(narrow(1.0 / size as f32));
    for element in input.as_chunks_mut().0 {
        let share = narrow(widen(u16::from_ne_bytes(*element)) * factor);
        *element = share.to_ne_bytes();
    }
}

impl Call {
    pub fn is_collective(&self) -> bool {
        !matches!(self.kind, Kind::Send(_) | Kind::Receive(_))
    }

    fn is_scaled_first(&self) -> bool {
        self.kind == Kind::AllReduce(ReduceOp::Average) && self.dtype == DataType::Bfloat16
    }

    /// Equal on all ranks.
    pub fn shape(&self) -> String {
        format!("{:?} of {} {}", self.kind, self.count, self.dtype)
    }

    /// What this rank reads, and what it writes.
    pub fn regions(&self, endpoint: &Endpoint) -> [Region; 2] {
        let (each, is) = (self.count * self.dtype.size(), |rank| usize::from(rank == endpoint.rank));
        // With where the one may lie in the other.
        let (read, written, in_place) = match self.kind {
            Kind::AllReduce(_) => (each, each, self.from == self.to),
            Kind::Reduce(_, root) => (each, each * is(root), self.from == self.to),
            Kind::ReduceScatter(_) => {
                (each * endpoint.size, each, self.to == self.from + each * endpoint.rank)
            }
            Kind::AllGather => (each, each * endpoint.size, self.from == self.to + each * endpoint.rank),
            Kind::Broadcast(root) => (each * is(root), each, self.from == self.to),
            Kind::Send(_) => (each, 0, true),
            Kind::Receive(_) => (0, each, true),
        };
        if !in_place && read > 0 && written > 0 && self.from < self.to + written && self.to < self.from + read
        {
            violation(&format!("{}: its buffers overlap, but not as an in-place call's do", self.shape()));
        }
        [
            Region { address: self.from, bytes: read, writes: false },
            Region { address: self.to, bytes: written, writes: true },
        ]
    }

    pub fn send(&self, endpoint: &Endpoint) {
        let mut input = read(self.from, self.regions(endpoint)[0].bytes);
        if self.is_scaled_first() {
            round_as_nccl_averages(&mut input, endpoint.size);
        }
        match self.kind {
            Kind::Send(peer) => endpoint.send("pair", peer, &input),
            Kind::Receive(_) => {}
            _ => endpoint.send_to_all("data", &input),
        }
    }

    /// An aborted call leaves garbage.
    pub fn receive(&self, endpoint: &Endpoint) {
        let length = self.regions(endpoint)[1].bytes;
        let output = self.result(endpoint).unwrap_or_else(|| vec![0xab; length]);
        if length > 0 && output.len() != length {
            violation("a receive is not as long as its send");
        }
        write(self.to, &output[..length]);
    }

    fn result(&self, endpoint: &Endpoint) -> Option<Vec<u8>> {
        let mut inputs = match self.kind {
            Kind::Send(_) => return Some(Vec::new()),
            Kind::Receive(peer) => return endpoint.receive("pair", peer),
            _ => endpoint.receive_from_all("data")?,
        };
        let reduced = |op: ReduceOp| {
            let op = if self.is_scaled_first() { ReduceOp::Sum } else { op };
            let mut output = inputs[0].clone();
            Reducer::new(self.dtype, op.into(), endpoint.size)
                .fold(&mut output, inputs.iter().map(Vec::as_slice));
            output
        };
        Some(match self.kind {
            Kind::AllReduce(op) | Kind::Reduce(op, _) => reduced(op),
            Kind::ReduceScatter(op) => {
                reduced(op).chunks(self.count * self.dtype.size()).nth(endpoint.rank)?.into()
            }
            Kind::Broadcast(root) => inputs.swap_remove(root),
            _ => inputs.concat(),
        })
    }
}
