//! One file per algorithm. For `n` ranks and `S` bytes:
//!
//! | algorithm | steps | bytes sent by a rank |
//! | --- | --- | --- |
//! | recursive doubling | log n | S log n |
//! | halving-doubling | 2 log n | 2S (n − 1) / n |
//! | ring | 2 (n − 1) | 2S (n − 1) / n |
//! | pairwise | 2 (n − 1) | 2S (n − 1) / n |
//!
//! The first two cost two more steps, of `S` each, when `n` is not a power of two.

mod adasum;
mod allgather;
mod broadcast;
mod butterfly;
mod compressed;
mod gossip;
mod hierarchical;
mod pairwise;
mod relay;
mod ring;
mod scatter;
mod trays;

use std::ops::Range;

pub use adasum::adasum;
pub use allgather::allgather;
pub use broadcast::broadcast;
pub(crate) use compressed::compressed;
pub use gossip::BruckAllgather;
pub(crate) use hierarchical::Levels;
pub use scatter::{alltoall, reducescatter};
use serde::{Deserialize, Serialize};
pub(crate) use trays::may_have_trays;

use crate::{DataType, Group, Mesh, Reducer, Reduction, Result};

/// A way to allreduce. All ranks must use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    /// The fewest steps, for small tensors.
    RecursiveDoubling,
    /// Few steps and the fewest bytes, for medium tensors on many ranks.
    HalvingDoubling,
    /// The fewest bytes, pipelined, for large tensors.
    Ring,
    /// Each input goes straight to the rank that sums it, so half precision is rounded only once.
    /// Among a few ranks of one host, the result comes back in the input's place.
    Pairwise,
}

/// Replaces `data` with its reduction over the group. Every rank gets the same bits.
pub fn allreduce(
    mesh: &mut Mesh,
    group: Group<'_>,
    algorithm: Algorithm,
    dtype: DataType,
    reduction: Reduction,
    data: &mut [u8],
) -> Result<()> {
    let reducer = Reducer::new(dtype, reduction, group.size());
    reducer.prepare(data);
    if group.size() == 1 || data.is_empty() {
        reducer.finish(data);
        return Ok(());
    }
    match algorithm {
        Algorithm::RecursiveDoubling => butterfly::recursive_doubling(mesh, group, &reducer, data),
        Algorithm::HalvingDoubling => butterfly::halving_doubling(mesh, group, &reducer, data),
        Algorithm::Ring => ring::allreduce(mesh, group, &reducer, data),
        Algorithm::Pairwise => pairwise::allreduce(mesh, group, &reducer, data),
    }
}

/// Cuts `0..bytes` into ranges of `step` bytes. The last may be shorter.
fn segments(bytes: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(step).map(move |start| start..bytes.min(start + step))
}

/// Ranges of these lengths, the first from `start`.
fn back_to_back(start: usize, lengths: &[usize]) -> Vec<Range<usize>> {
    let after = |end: &mut usize, length: &usize| Some(std::mem::replace(end, *end + length)..*end);
    lengths.iter().scan(start, after).collect()
}

/// Part `index` of `whole` cut into `parts` near-equal runs of whole elements.
fn part(whole: &Range<usize>, dtype: DataType, parts: usize, index: usize) -> Range<usize> {
    let elements = whole.len() / dtype.size();
    let edge = |index: usize| whole.start + elements * index / parts * dtype.size();
    edge(index)..edge(index + 1)
}
