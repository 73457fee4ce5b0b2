//! The collectives that leave each rank with a result of its own.

use super::allreduce::{Algorithm, allreduce};
use super::partition::back_to_back;
use super::pipeline::{CopyOnly, OnReceive, Route, Transfer, run_pipeline};
use crate::{DataType, Group, Mesh, Reducer, Reduction, Result};

/// Leaves this rank's part of the reduction where it lies in `data`, and spoils the rest. `counts`
/// holds each rank's count of bytes.
pub fn reducescatter(
    mesh: &mut Mesh,
    group: Group<'_>,
    dtype: DataType,
    reduction: Reduction,
    data: &mut [u8],
    counts: &[usize],
) -> Result<()> {
    if dtype.is_half_precision() || group.size() == 1 {
        return allreduce(mesh, group, Algorithm::Pairwise, dtype, reduction, data);
    }
    let reducer = Reducer::new(dtype, reduction, group.size());
    let ranges = back_to_back(0, counts);
    let last = group.size() - 1;
    reducer.prepare(data);
    let transfer = |step| Transfer {
        range: ranges[group.position_behind(step + 1)].clone(),
        on_receive: (step > 0).then_some(if step == last { OnReceive::Complete } else { OnReceive::Combine }),
        is_sent: step < last,
    };
    run_pipeline(mesh, Route::ring(group), data, &(0..=last).map(transfer).collect::<Vec<_>>(), &reducer)
}

/// Sends each rank its run of `input`, and joins what they send. `sent` and `received` count bytes.
pub fn alltoall(
    mesh: &mut Mesh,
    group: Group<'_>,
    input: &[u8],
    sent: &[usize],
    received: &[usize],
) -> Result<Vec<u8>> {
    let me = group.position();
    let length = received.iter().sum();
    let incoming = back_to_back(0, received);
    let outgoing = back_to_back(length, sent);
    // A pipeline works within one buffer, so the input is put behind the output.
    let mut data = vec![0; length + input.len()];
    data[length..].copy_from_slice(input);
    data.copy_within(outgoing[me].clone(), incoming[me].start);
    for step in 1..group.size() {
        let transfers = [
            Transfer::send(outgoing[(me + step) % group.size()].clone()),
            Transfer::receive(incoming[group.position_behind(step)].clone(), OnReceive::Overwrite),
        ];
        run_pipeline(
            mesh,
            Route { from: group.behind(step), to: group.ahead(step) },
            &mut data,
            &transfers,
            CopyOnly,
        )?;
    }
    data.truncate(length);
    data.shrink_to_fit();
    Ok(data)
}
