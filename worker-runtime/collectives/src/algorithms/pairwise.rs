//! The pairwise allreduce, in which each input is sent only once before it is reduced.

use super::allgather::ring_allgather;
use super::in_place;
use super::partition::{part, segments};
use super::pipeline::{Combiner, OnReceive, Route, Transfer, run_pipeline};
use crate::{Group, Mesh, Reducer, Result};

/// One rank's chunk of a half-precision sum, kept in float32.
struct Total<'a> {
    reducer: &'a Reducer,
    values: &'a mut [f32],
}

impl Combiner for Total<'_> {
    fn unit(&self) -> usize {
        2
    }

    fn combine(&mut self, _: OnReceive, offset: usize, _: &mut [u8], theirs: &[u8]) {
        self.reducer.accumulate(&mut self.values[offset / 2..][..theirs.len() / 2], theirs);
    }
}

/// Each rank collects one chunk from all the others, and the results go round the ring.
pub(super) fn allreduce(mesh: &mut Mesh, group: Group<'_>, reducer: &Reducer, data: &mut [u8]) -> Result<()> {
    if in_place::is_available(mesh, group)? {
        return in_place::allreduce(mesh, group, reducer, &mut [data].into_iter().collect());
    }
    let size = group.size();
    let me = group.position();
    let widened = reducer.dtype().is_half_precision();
    let mut values = Vec::new();
    for segment in segments(data.len(), size * mesh.chunk_bytes) {
        let chunk = |position: usize| part(&segment, reducer.dtype(), size, position % size);
        if widened {
            values.resize(chunk(me).len() / 2, 0.0);
            reducer.widen(&mut values, &data[chunk(me)]);
        }
        for step in 1..size {
            let route = Route { from: group.behind(step), to: group.ahead(step) };
            let transfers =
                [Transfer::send(chunk(me + step)), Transfer::receive(chunk(me), OnReceive::Combine)];
            if widened {
                run_pipeline(mesh, route, data, &transfers, Total { reducer, values: &mut values })?;
            } else {
                run_pipeline(mesh, route, data, &transfers, reducer)?;
            }
        }
        if widened {
            reducer.finish_accumulated(&mut data[chunk(me)], &mut values);
        } else {
            reducer.finish(&mut data[chunk(me)]);
        }
        ring_allgather(mesh, group, data, chunk)?;
    }
    Ok(())
}
