//! Adasum: inputs that are orthogonal add up, and equal ones average.
//!
//! It is halving-doubling. At each level two blocks of ranks hold `a` and `b` in pieces, sum their
//! pieces' dot products, and replace the pair with `a (1 − a·b / 2‖a‖²) + b (1 − a·b / 2‖b‖²)`.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::allreduce::{Algorithm, allreduce};
use super::pipeline::{CopyOnly, OnReceive, Route, Transfer, run_pipeline};
use crate::{DataType, Group, Mesh, ReduceOp, Reducer, Result};

/// Replaces `data` with its Adasum. It must hold floats, and the group's size must be a power of two.
pub fn adasum(
    mesh: &mut Mesh,
    group: Group<'_>,
    dtype: DataType,
    scales: (f64, f64),
    data: &mut [u8],
) -> Result<()> {
    let reducer = Reducer::new(
        dtype,
        crate::Reduction { op: ReduceOp::Sum, prescale: scales.0, postscale: scales.1 },
        1,
    );
    reducer.prepare(data);
    let elements = data.len() / dtype.size();
    if dtype.is_half_precision() {
        let mut wide = vec![0.0; elements.next_multiple_of(group.size())];
        reducer.widen(&mut wide[..elements], data);
        combine(mesh, group, &mut wide, 0, |sum| sum as f32)?;
        reducer.finish_accumulated(data, &mut wide[..elements]);
        return Ok(());
    }
    match dtype {
        DataType::Float64 => padded(mesh, group, data, |sum| sum),
        _ => padded(mesh, group, data, |sum| sum as f32),
    }?;
    reducer.finish(data);
    Ok(())
}

/// Zeros change no dot product, and with them every piece halves evenly.
fn padded<T: Pod + Into<f64>>(
    mesh: &mut Mesh,
    group: Group<'_>,
    data: &mut [u8],
    round: fn(f64) -> T,
) -> Result<()> {
    let mut elements = vec![T::zeroed(); (data.len() / size_of::<T>()).next_multiple_of(group.size())];
    cast_slice_mut(&mut elements)[..data.len()].copy_from_slice(data);
    combine(mesh, group, &mut elements, 0, round)?;
    data.copy_from_slice(&cast_slice(&elements)[..data.len()]);
    Ok(())
}

fn combine<T: Pod + Into<f64>>(
    mesh: &mut Mesh,
    group: Group<'_>,
    piece: &mut [T],
    level: u32,
    round: fn(f64) -> T,
) -> Result<()> {
    let me = group.position();
    let distance = 1 << level;
    if distance >= group.size() {
        return Ok(());
    }
    let route = Route::with(group.at(me ^ distance));
    let is_lower = me & distance == 0;
    let half = size_of_val(piece) / 2;
    let (kept, given) = if is_lower { (0..half, half..2 * half) } else { (half..2 * half, 0..half) };
    let receive = || Transfer::receive(given.clone(), OnReceive::Overwrite);
    run_pipeline(mesh, route, cast_slice_mut(piece), &[Transfer::send(given.clone()), receive()], CopyOnly)?;

    // On both sides the first half is now a part of the lower block's vector.
    let (a, b) = piece.split_at_mut(piece.len() / 2);
    let mut products = [0.0_f64; 3];
    for (a, b) in a.iter().zip(&*b).map(|(a, b)| ((*a).into(), (*b).into())) {
        products = [products[0] + a * b, products[1] + a * a, products[2] + b * b];
    }
    let both = group.block(2 * distance);
    let sum = ReduceOp::Sum.into();
    allreduce(
        mesh,
        both,
        Algorithm::RecursiveDoubling,
        DataType::Float64,
        sum,
        cast_slice_mut(&mut products),
    )?;
    let [of_a, of_b] = [products[1], products[2]]
        .map(|norm| if norm < f64::MIN_POSITIVE.sqrt() { 1.0 } else { 1.0 - products[0] / (2.0 * norm) });
    let (mine, theirs, weights) = if is_lower { (a, b, (of_a, of_b)) } else { (b, a, (of_b, of_a)) };
    for (mine, theirs) in mine.iter_mut().zip(theirs) {
        *mine = round((*mine).into() * weights.0 + (*theirs).into() * weights.1);
    }
    combine(mesh, group, mine, level + 1, round)?;
    run_pipeline(mesh, route, cast_slice_mut(piece), &[Transfer::send(kept), receive()], CopyOnly)
}
