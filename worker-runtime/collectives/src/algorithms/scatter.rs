//! The collectives that leave each rank with a result of its own.

use super::allreduce::{Algorithm, allreduce};
use super::partition::back_to_back;
use super::pipeline::{OnReceive, Route, Transfer, run_pipeline, send_receive};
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
    let mut output = vec![0; received.iter().sum()];
    alltoall_into(mesh, group, input, sent, received, &mut output).map(|()| output)
}

/// An [`alltoall`] into `output`, which is as long as `received` together.
pub fn alltoall_into(
    mesh: &mut Mesh,
    group: Group<'_>,
    input: &[u8],
    sent: &[usize],
    received: &[usize],
    output: &mut [u8],
) -> Result<()> {
    let me = group.position();
    let incoming = back_to_back(0, received);
    let outgoing = back_to_back(0, sent);
    output[incoming[me].clone()].copy_from_slice(&input[outgoing[me].clone()]);
    for step in 1..group.size() {
        send_receive(
            mesh,
            Route { from: group.behind(step), to: group.ahead(step) },
            &input[outgoing[group.position_ahead(step)].clone()],
            &mut output[incoming[group.position_behind(step)].clone()],
        )?;
    }
    Ok(())
}
