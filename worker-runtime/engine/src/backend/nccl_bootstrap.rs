//! What the ranks of a process set tell each other to set up NCCL, over the engine's own links.

use roundel_collectives::{self as collectives, Group, Mesh};
use roundel_gpu::CommSet;
use roundel_gpu::nccl::abi::UniqueId;
use roundel_gpu::nccl::{self, CommInit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec;
use crate::error::{Error, Result};

/// Every rank's `mine`, in the group's order.
pub(super) fn exchange<T: Serialize + DeserializeOwned>(
    mesh: &mut Mesh,
    group: Group<'_>,
    mine: &T,
) -> Result<Vec<T>> {
    let encoded = codec::encode(mine)?;
    let length = (encoded.len() as u32).to_le_bytes();
    let lengths = collectives::allgather(mesh, group, &length, &vec![length.len(); group.size()])?;
    let lengths: Vec<_> =
        lengths.as_chunks().0.iter().map(|length| u32::from_le_bytes(*length) as usize).collect();
    let all = collectives::allgather(mesh, group, &encoded, &lengths)?;
    let mut values = Vec::new();
    let mut start = 0;
    for length in lengths {
        values.push(codec::decode(&all[start..start + length])?);
        start += length;
    }
    Ok(values)
}

/// This rank's place in one communicator.
struct Placement {
    /// The position in the group of the communicator's first rank, which makes its id.
    leader: usize,
    position: usize,
    size: usize,
}

/// Shares the ids of a set's communicators. With `slots` ranks in each worker, the two levels of a
/// hierarchical allreduce get communicators too.
pub(super) fn share_ids(
    mesh: &mut Mesh,
    group: Group<'_>,
    slots: Option<usize>,
) -> Result<CommSet<CommInit>> {
    let me = group.position();
    let mut placements = vec![Placement { leader: 0, position: me, size: group.size() }];
    if let Some(slots) = slots {
        placements.push(Placement { leader: me - me % slots, position: me % slots, size: slots });
        placements.push(Placement { leader: me % slots, position: me / slots, size: group.size() / slots });
    }
    let make_id = |placement: &Placement| {
        let id = (placement.leader == me).then(|| nccl::library()?.unique_id()).transpose();
        // Making an id needs no peer, so a new membership would not help.
        id.map(|id| id.map(|id| id.0.to_vec())).map_err(|error| Error::Device(error.to_string()))
    };
    let own_ids: Vec<Option<Vec<u8>>> = placements.iter().map(make_id).collect::<Result<_>>()?;
    let ids = exchange(mesh, group, &own_ids)?;
    let init = |level: usize| {
        let Placement { leader, position, size } = *placements.get(level)?;
        Some(CommInit { id: UniqueId(ids[leader].get(level)?.as_deref()?.try_into().ok()?), position, size })
    };
    let all = init(0).ok_or_else(|| Error::Codec("the first rank sent no id for NCCL".into()))?;
    Ok(CommSet { all, levels: init(1).zip(init(2)).map(Into::into) })
}
