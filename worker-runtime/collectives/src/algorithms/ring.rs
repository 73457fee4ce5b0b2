//! The ring allreduce.

use super::partition::{part, segments};
use super::pipeline::{OnReceive, Route, Transfer, run_pipeline};
use crate::{Group, Mesh, Reducer, Result};

/// Each chunk goes round once to be reduced, and once more to be handed out. The ring runs on one
/// segment after another, so a chunk is still in the cache when its result comes back.
pub(super) fn allreduce(mesh: &mut Mesh, group: Group<'_>, reducer: &Reducer, data: &mut [u8]) -> Result<()> {
    let size = group.size();
    let last = 2 * (size - 1);
    let transfers: Vec<Transfer> = segments(data.len(), size * mesh.chunk_bytes)
        .flat_map(|segment| {
            (0..=last).map(move |step| Transfer {
                range: part(&segment, reducer.dtype(), size, group.position_behind(step)),
                on_receive: match step {
                    0 => None,
                    _ if step < size - 1 => Some(OnReceive::Combine),
                    _ if step == size - 1 => Some(OnReceive::Complete),
                    _ => Some(OnReceive::Overwrite),
                },
                is_sent: step < last,
            })
        })
        .collect();
    run_pipeline(mesh, Route::ring(group), data, &transfers, reducer)
}
