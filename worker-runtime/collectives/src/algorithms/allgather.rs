use std::ops::Range;

use super::relay::{Arrival, Leg, Verbatim, relay};
use super::{back_to_back, ring};
use crate::{Group, Mesh, Result};

/// Joins every rank's bytes in the group's order. `lengths` holds each rank's count.
pub fn allgather(mesh: &mut Mesh, group: Group<'_>, mine: &[u8], lengths: &[usize]) -> Result<Vec<u8>> {
    let ranges = back_to_back(0, lengths);
    let mut all = vec![0; lengths.iter().sum()];
    all[ranges[group.position()].clone()].copy_from_slice(mine);
    if group.size() > 1 {
        pass_around(mesh, group, &mut all, |position| ranges[position].clone())?;
    }
    Ok(all)
}

/// Gives every rank the range of `data` that each position holds.
pub(super) fn pass_around(
    mesh: &mut Mesh,
    group: Group<'_>,
    data: &mut [u8],
    held_by: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let legs: Vec<Leg> = (0..group.size())
        .map(|step| Leg {
            range: held_by(group.position_behind(step)),
            arrival: (step > 0).then_some(Arrival::Overwrite),
            sent: step + 1 < group.size(),
        })
        .collect();
    relay(mesh, ring::route(group), data, &legs, Verbatim)
}
