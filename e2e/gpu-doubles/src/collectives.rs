//! What each of NCCL's calls reads, writes and computes.

use roundel_collectives::{DataType, ReduceOp, Reducer};

use crate::machine::{Touch, read, write};
use crate::post::Post;
use crate::violation;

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
    pub fn touches(&self, post: &Post) -> [Touch; 2] {
        let (each, is) = (self.count * self.dtype.size(), |rank| usize::from(rank == post.rank));
        // With where the one may lie in the other.
        let (read, written, in_place) = match self.kind {
            Kind::AllReduce(_) => (each, each, self.from == self.to),
            Kind::Reduce(_, root) => (each, each * is(root), self.from == self.to),
            Kind::ReduceScatter(_) => (each * post.size, each, self.to == self.from + each * post.rank),
            Kind::AllGather => (each, each * post.size, self.from == self.to + each * post.rank),
            Kind::Broadcast(root) => (each * is(root), each, self.from == self.to),
            Kind::Send(_) => (each, 0, true),
            Kind::Receive(_) => (0, each, true),
        };
        if !in_place && read > 0 && written > 0 && self.from < self.to + written && self.to < self.from + read
        {
            violation(&format!("{}: its buffers overlap, but not as an in-place call's do", self.shape()));
        }
        [
            Touch { address: self.from, bytes: read, writes: false },
            Touch { address: self.to, bytes: written, writes: true },
        ]
    }

    pub fn send(&self, post: &Post) {
        let mut input = read(self.from, self.touches(post)[0].bytes);
        if self.is_scaled_first() {
            round_as_nccl_averages(&mut input, post.size);
        }
        match self.kind {
            Kind::Send(peer) => post.send("pair", peer, &input),
            Kind::Receive(_) => {}
            _ => post.send_to_all("data", &input),
        }
    }

    /// An aborted call leaves rubbish.
    pub fn receive(&self, post: &Post) {
        let length = self.touches(post)[1].bytes;
        let output = self.result(post).unwrap_or_else(|| vec![0xab; length]);
        if length > 0 && output.len() != length {
            violation("a receive is not as long as its send");
        }
        write(self.to, &output[..length]);
    }

    fn result(&self, post: &Post) -> Option<Vec<u8>> {
        let mut inputs = match self.kind {
            Kind::Send(_) => return Some(Vec::new()),
            Kind::Receive(peer) => return post.receive("pair", peer),
            _ => post.receive_from_all("data")?,
        };
        let reduced = |op: ReduceOp| {
            let op = if self.is_scaled_first() { ReduceOp::Sum } else { op };
            let mut output = inputs[0].clone();
            Reducer::new(self.dtype, op.into(), post.size)
                .fold(&mut output, inputs.iter().map(Vec::as_slice));
            output
        };
        Some(match self.kind {
            Kind::AllReduce(op) | Kind::Reduce(op, _) => reduced(op),
            Kind::ReduceScatter(op) => {
                reduced(op).chunks(self.count * self.dtype.size()).nth(post.rank)?.into()
            }
            Kind::Broadcast(root) => inputs.swap_remove(root),
            _ => inputs.concat(),
        })
    }
}
