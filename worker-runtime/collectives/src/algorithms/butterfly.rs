//! The allreduces in which a rank exchanges data with the partners whose position differs in one bit.

use super::partition::part;
use super::pipeline::{OnReceive, Route, Transfer, run_pipeline};
use crate::{Group, Mesh, Reducer, Result};

pub(super) fn recursive_doubling(
    mesh: &mut Mesh,
    group: Group<'_>,
    reducer: &Reducer,
    data: &mut [u8],
) -> Result<()> {
    on_power_of_two(mesh, group, reducer, data, |mesh, data, partners| {
        for &partner in partners {
            let swap = [Transfer::send(0..data.len()), Transfer::receive(0..data.len(), OnReceive::Combine)];
            run_pipeline(mesh, Route::with(group.at(partner)), data, &swap, reducer)?;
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
        let mut allgather_steps = Vec::new();
        for &partner in partners {
            let route = Route::with(group.at(partner));
            let half = usize::from(group.position() > partner);
            let given = part(&mine, reducer.dtype(), 2, 1 - half);
            mine = part(&mine, reducer.dtype(), 2, half);
            run_pipeline(
                mesh,
                route,
                data,
                &[Transfer::send(given.clone()), Transfer::receive(mine.clone(), OnReceive::Combine)],
                reducer,
            )?;
            allgather_steps.push((
                route,
                [Transfer::send(mine.clone()), Transfer::receive(given, OnReceive::Overwrite)],
            ));
        }
        reducer.finish(&mut data[mine]);
        allgather_steps
            .iter()
            .rev()
            .try_for_each(|(route, transfers)| run_pipeline(mesh, *route, data, transfers, reducer))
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
    let me = group.position();
    let whole = 0..data.len();
    let steps = group.size().ilog2();
    let core = 1 << steps;
    if me >= core {
        let transfers = [Transfer::send(whole.clone()), Transfer::receive(whole, OnReceive::Overwrite)];
        return run_pipeline(mesh, Route::with(group.at(me - core)), data, &transfers, reducer);
    }
    let extra_rank = (me + core < group.size()).then(|| Route::with(group.at(me + core)));
    if let Some(extra_rank) = extra_rank {
        run_pipeline(
            mesh,
            extra_rank,
            data,
            &[Transfer::receive(whole.clone(), OnReceive::Combine)],
            reducer,
        )?;
    }
    let partners: Vec<usize> = (0..steps).map(|bit| me ^ (1 << bit)).collect();
    butterfly(mesh, data, &partners)?;
    extra_rank
        .map_or(Ok(()), |extra_rank| run_pipeline(mesh, extra_rank, data, &[Transfer::send(whole)], reducer))
}
