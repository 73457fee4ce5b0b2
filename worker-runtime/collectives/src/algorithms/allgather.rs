//! The allgather, which is a ring.

use std::ops::Range;

use super::partition::back_to_back;
use super::pipeline::{CopyOnly, OnReceive, Route, Transfer, run_pipeline};
use crate::{Group, Mesh, Result};

/// Joins every rank's bytes in the group's order. `lengths` holds each rank's count.
pub fn allgather(mesh: &mut Mesh, group: Group<'_>, mine: &[u8], lengths: &[usize]) -> Result<Vec<u8>> {
    let mut all = vec![0; lengths.iter().sum()];
    allgather_into(mesh, group, mine, lengths, &mut all).map(|()| all)
}

/// An [`allgather`] into `all`, which is as long as `lengths` together.
pub fn allgather_into(
    mesh: &mut Mesh,
    group: Group<'_>,
    mine: &[u8],
    lengths: &[usize],
    all: &mut [u8],
) -> Result<()> {
    let ranges = back_to_back(0, lengths);
    all[ranges[group.position()].clone()].copy_from_slice(mine);
    if group.size() > 1 {
        ring_allgather(mesh, group, all, |position| ranges[position].clone())?;
    }
    Ok(())
}

/// Gives every rank the range of `data` that each position holds.
pub(super) fn ring_allgather(
    mesh: &mut Mesh,
    group: Group<'_>,
    data: &mut [u8],
    held_by: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let transfers: Vec<Transfer> = (0..group.size())
        .map(|step| Transfer {
            range: held_by(group.position_behind(step)),
            on_receive: (step > 0).then_some(OnReceive::Overwrite),
            is_sent: step + 1 < group.size(),
        })
        .collect();
    run_pipeline(mesh, Route::ring(group), data, &transfers, CopyOnly)
}
