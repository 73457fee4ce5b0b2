//! The collectives that leave each rank with a result of its own.

use super::relay::{Arrival, Leg, Route, Verbatim, relay};
use super::{Algorithm, back_to_back, ring};
use crate::{DataType, Group, Mesh, Reducer, Reduction, Result};

/// Leaves this rank's share of the reduction where it lies in `data`, and spoils the rest. `shares`
/// holds each rank's count of bytes.
pub fn reducescatter(
    mesh: &mut Mesh,
    group: Group<'_>,
    dtype: DataType,
    reduction: Reduction,
    data: &mut [u8],
    shares: &[usize],
) -> Result<()> {
    if dtype.is_half_precision() || group.size() == 1 {
        return super::allreduce(mesh, group, Algorithm::Pairwise, dtype, reduction, data);
    }
    let (reducer, ranges, last) =
        (Reducer::new(dtype, reduction, group.size()), back_to_back(0, shares), group.size() - 1);
    reducer.prepare(data);
    let leg = |step| Leg {
        range: ranges[group.position_behind(step + 1)].clone(),
        arrival: (step > 0).then_some(if step == last { Arrival::Complete } else { Arrival::Combine }),
        sent: step < last,
    };
    relay(mesh, ring::route(group), data, &(0..=last).map(leg).collect::<Vec<_>>(), &reducer)
}

/// Sends each rank its run of `input`, and joins what they send. `sent` and `received` count bytes.
pub fn alltoall(
    mesh: &mut Mesh,
    group: Group<'_>,
    input: &[u8],
    sent: &[usize],
    received: &[usize],
) -> Result<Vec<u8>> {
    let (length, me) = (received.iter().sum(), group.position());
    let (incoming, outgoing) = (back_to_back(0, received), back_to_back(length, sent));
    // A relay works within one buffer, so the input rides behind the output.
    let mut data = vec![0; length + input.len()];
    data[length..].copy_from_slice(input);
    data.copy_within(outgoing[me].clone(), incoming[me].start);
    for step in 1..group.size() {
        let legs = [
            Leg::send(outgoing[(me + step) % group.size()].clone()),
            Leg::receive(incoming[group.position_behind(step)].clone(), Arrival::Overwrite),
        ];
        relay(mesh, Route { from: group.behind(step), to: group.ahead(step) }, &mut data, &legs, Verbatim)?;
    }
    data.truncate(length);
    data.shrink_to_fit();
    Ok(data)
}
