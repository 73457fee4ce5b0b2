//! The entry to the allreduces that work on one level.

use serde::{Deserialize, Serialize};

use super::{butterfly, pairwise, ring};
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
