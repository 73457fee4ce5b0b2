//! The allreduces in which a rank meets the partners whose position differs in one bit.

use super::part;
use super::relay::{Arrival, Leg, Route, relay};
use crate::{Group, Mesh, Reducer, Result};

pub(super) fn recursive_doubling(
    mesh: &mut Mesh,
    group: Group<'_>,
    reducer: &Reducer,
    data: &mut [u8],
) -> Result<()> {
    on_power_of_two(mesh, group, reducer, data, |mesh, data, partners| {
        for &partner in partners {
            let swap = [Leg::send(0..data.len()), Leg::receive(0..data.len(), Arrival::Combine)];
            relay(mesh, Route::with(group.at(partner)), data, &swap, reducer)?;
        }
        reducer.finish(data);
        Ok(())
    })
}

pub(super) fn halving_doubling(
    mesh: &mut Mesh,
    group: Group<'_>,
    reducer: &Reducer,
    data: &mut [u8],
) -> Result<()> {
    on_power_of_two(mesh, group, reducer, data, |mesh, data, partners| {
        let mut mine = 0..data.len();
        let mut way_back = Vec::new();
        for &partner in partners {
            let route = Route::with(group.at(partner));
            let half = usize::from(group.position() > partner);
            let given = part(&mine, reducer.dtype(), 2, 1 - half);
            mine = part(&mine, reducer.dtype(), 2, half);
            relay(
                mesh,
                route,
                data,
                &[Leg::send(given.clone()), Leg::receive(mine.clone(), Arrival::Combine)],
                reducer,
            )?;
            way_back.push((route, [Leg::send(mine.clone()), Leg::receive(given, Arrival::Overwrite)]));
        }
        reducer.finish(&mut data[mine]);
        way_back.iter().rev().try_for_each(|(route, legs)| relay(mesh, *route, data, legs, reducer))
    })
}

/// Runs `butterfly` on the largest power of two of ranks. Each rank beyond those hands its input
/// to one of them, and gets the result back.
fn on_power_of_two(
    mesh: &mut Mesh,
    group: Group<'_>,
    reducer: &Reducer,
    data: &mut [u8],
    butterfly: impl FnOnce(&mut Mesh, &mut [u8], &[usize]) -> Result<()>,
) -> Result<()> {
    let (me, whole, steps) = (group.position(), 0..data.len(), group.size().ilog2());
    let core = 1 << steps;
    if me >= core {
        let legs = [Leg::send(whole.clone()), Leg::receive(whole, Arrival::Overwrite)];
        return relay(mesh, Route::with(group.at(me - core)), data, &legs, reducer);
    }
    let guest = (me + core < group.size()).then(|| Route::with(group.at(me + core)));
    if let Some(guest) = guest {
        relay(mesh, guest, data, &[Leg::receive(whole.clone(), Arrival::Combine)], reducer)?;
    }
    let partners: Vec<usize> = (0..steps).map(|bit| me ^ (1 << bit)).collect();
    butterfly(mesh, data, &partners)?;
    guest.map_or(Ok(()), |guest| relay(mesh, guest, data, &[Leg::send(whole)], reducer))
}
