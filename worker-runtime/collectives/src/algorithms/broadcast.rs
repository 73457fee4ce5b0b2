//! The broadcast: a binomial tree, or for large tensors a chain.

use super::pipeline::{CopyOnly, OnReceive, Route, Transfer, run_pipeline};
use crate::{Group, Mesh, Result};

/// Up to this many bytes for each rank, a tree's few steps beat a chain's few bytes.
const MAX_TREE_BYTES_PER_RANK: usize = 16 << 10;

/// Gives every rank the `data` of the rank at position `root`.
pub fn broadcast(mesh: &mut Mesh, group: Group<'_>, root: usize, data: &mut [u8]) -> Result<()> {
    if group.size() == 1 || data.is_empty() {
        return Ok(());
    }
    let distance = group.position_behind(root);
    if data.len() <= MAX_TREE_BYTES_PER_RANK * group.size() {
        return tree(mesh, group, distance, data);
    }
    let on_receive = (distance > 0).then_some(OnReceive::Overwrite);
    let transfer = Transfer { range: 0..data.len(), on_receive, is_sent: distance + 1 < group.size() };
    run_pipeline(mesh, Route::ring(group), data, &[transfer], CopyOnly)
}

/// The ranks that have the data double in each step.
fn tree(mesh: &mut Mesh, group: Group<'_>, distance: usize, data: &mut [u8]) -> Result<()> {
    let whole = 0..data.len();
    for reach in (0..=group.size().ilog2()).map(|step| 1 << step) {
        if distance < reach && distance + reach < group.size() {
            run_pipeline(
                mesh,
                Route::with(group.ahead(reach)),
                data,
                &[Transfer::send(whole.clone())],
                CopyOnly,
            )?;
        } else if (reach..2 * reach).contains(&distance) {
            let transfer = Transfer::receive(whole.clone(), OnReceive::Overwrite);
            run_pipeline(mesh, Route::with(group.behind(reach)), data, &[transfer], CopyOnly)?;
        }
    }
    Ok(())
}
