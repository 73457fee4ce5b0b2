use super::relay::{Arrival, Leg, Route, Verbatim, relay};
use super::ring;
use crate::{Group, Mesh, Result};

/// Up to this many bytes for each rank, a tree's few steps beat a chain's few bytes.
const TREE_BYTES_PER_RANK: usize = 16 << 10;

/// Gives every rank the `data` of the rank at position `root`.
pub fn broadcast(mesh: &mut Mesh, group: Group<'_>, root: usize, data: &mut [u8]) -> Result<()> {
    if group.size() == 1 || data.is_empty() {
        return Ok(());
    }
    let distance = group.position_behind(root);
    if data.len() <= TREE_BYTES_PER_RANK * group.size() {
        return tree(mesh, group, distance, data);
    }
    let arrival = (distance > 0).then_some(Arrival::Overwrite);
    let leg = Leg { range: 0..data.len(), arrival, sent: distance + 1 < group.size() };
    relay(mesh, ring::route(group), data, &[leg], Verbatim)
}

/// The ranks that have the data double in each step.
fn tree(mesh: &mut Mesh, group: Group<'_>, distance: usize, data: &mut [u8]) -> Result<()> {
    let whole = 0..data.len();
    for reach in (0..=group.size().ilog2()).map(|step| 1 << step) {
        if distance < reach && distance + reach < group.size() {
            relay(mesh, Route::with(group.ahead(reach)), data, &[Leg::send(whole.clone())], Verbatim)?;
        } else if (reach..2 * reach).contains(&distance) {
            let leg = Leg::receive(whole.clone(), Arrival::Overwrite);
            relay(mesh, Route::with(group.behind(reach)), data, &[leg], Verbatim)?;
        }
    }
    Ok(())
}
