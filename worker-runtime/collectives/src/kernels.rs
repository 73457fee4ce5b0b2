//! Element-wise arithmetic on unaligned bytes. Each loop is compiled once per instruction set,
//! and the widest that the processor has is chosen at run time.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::{DataType, ReduceOp, Reduction};

/// Half-precision elements are converted this many at a time, on the stack.
const BLOCK: usize = 512;

/// All operations commute, so two ranks that swap and combine get the same bits.
trait Number: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn minimum(self, other: Self) -> Self;
    fn maximum(self, other: Self) -> Self;
    fn scaled(self, factor: f64, divisor: usize) -> Self;
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Number for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn minimum(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn scaled(self, factor: f64, divisor: usize) -> Self {
                if factor == 1.0 {
                    (i64::from(self) / divisor as i64) as Self
                } else {
                    (self as f64 * factor / divisor as f64) as Self
                }
            }
        }
    )*};
}
integers!(u8 i8 u16 i16 i32 i64);

macro_rules! floats {
    ($($float:ty)*) => {$(
        impl Number for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn minimum(self, other: Self) -> Self {
                if self.is_nan() || other.is_nan() {
                    Self::NAN
                } else if self.total_cmp(&other).is_le() { self } else { other }
            }
            #[inline(always)]
            fn maximum(self, other: Self) -> Self {
                if self.is_nan() || other.is_nan() {
                    Self::NAN
                } else if self.total_cmp(&other).is_ge() { self } else { other }
            }
            #[inline(always)]
            fn scaled(self, factor: f64, divisor: usize) -> Self {
                self * (factor / divisor as f64) as Self
            }
        }
    )*};
}
floats!(f32 f64);

#[inline(always)]
fn zip_with<T: Number>(into: &mut [u8], from: &[u8], operation: impl Fn(T, T) -> T) {
    for (mine, theirs) in into.chunks_exact_mut(size_of::<T>()).zip(from.chunks_exact(size_of::<T>())) {
        let result = operation(pod_read_unaligned(mine), pod_read_unaligned(theirs));
        mine.copy_from_slice(bytes_of(&result));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn combine<T: Number>(op: ReduceOp, into: &mut [u8], from: &[u8]) {
    match op {
        ReduceOp::Average | ReduceOp::Sum => zip_with(into, from, T::plus),
        ReduceOp::Min => zip_with(into, from, T::minimum),
        ReduceOp::Max => zip_with(into, from, T::maximum),
        ReduceOp::Product => zip_with(into, from, T::times),
    }
}

#[inline(always)]
fn zip_into_both<T: Number>(one: &mut [u8], other: &mut [u8], operation: impl Fn(T, T) -> T) {
    for (one, other) in one.chunks_exact_mut(size_of::<T>()).zip(other.chunks_exact_mut(size_of::<T>())) {
        let result = operation(pod_read_unaligned(one), pod_read_unaligned(other));
        one.copy_from_slice(bytes_of(&result));
        other.copy_from_slice(bytes_of(&result));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn sum_into_both<T: Number>(one: &mut [u8], other: &mut [u8], factor: f64, divisor: usize) {
    if factor == 1.0 && divisor == 1 {
        zip_into_both(one, other, T::plus);
    } else {
        zip_into_both(one, other, |one: T, other| one.plus(other).scaled(factor, divisor));
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn scale<T: Number>(data: &mut [u8], factor: f64, divisor: usize) {
    for element in data.chunks_exact_mut(size_of::<T>()) {
        let result = pod_read_unaligned::<T>(element).scaled(factor, divisor);
        element.copy_from_slice(bytes_of(&result));
    }
}

fn widen<H: Pod>(into: &mut [f32], from: &[u8])
where
    [H]: HalfFloatSliceExt,
{
    let mut aligned = [H::zeroed(); BLOCK];
    for (wide, bytes) in into.chunks_mut(BLOCK).zip(from.chunks(2 * BLOCK)) {
        let halves = &mut aligned[..wide.len()];
        cast_slice_mut(halves).copy_from_slice(bytes);
        halves.convert_to_f32_slice(wide);
    }
}

fn narrow<H: Pod>(into: &mut [u8], from: &[f32])
where
    [H]: HalfFloatSliceExt,
{
    let mut aligned = [H::zeroed(); BLOCK];
    for (bytes, wide) in into.chunks_mut(2 * BLOCK).zip(from.chunks(BLOCK)) {
        let halves = &mut aligned[..wide.len()];
        halves.convert_from_f32_slice(wide);
        bytes.copy_from_slice(cast_slice(halves));
    }
}

/// Calls `$kernel::<T>` with the Rust type of `$dtype`, or runs `$half` for half precision.
macro_rules! by_type {
    ($dtype:expr, $kernel:ident $arguments:tt, $half:expr) => {
        match $dtype {
            DataType::Bool | DataType::Uint8 => $kernel::<u8> $arguments,
            DataType::Int8 => $kernel::<i8> $arguments,
            DataType::Uint16 => $kernel::<u16> $arguments,
            DataType::Int16 => $kernel::<i16> $arguments,
            DataType::Int32 => $kernel::<i32> $arguments,
            DataType::Int64 => $kernel::<i64> $arguments,
            DataType::Float32 => $kernel::<f32> $arguments,
            DataType::Float64 => $kernel::<f64> $arguments,
            DataType::Float16 | DataType::Bfloat16 => $half,
        }
    };
}

/// The arithmetic of one allreduce.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    dtype: DataType,
    op: ReduceOp,
    prescale: f64,
    postscale: f64,
    divisor: usize,
}

impl Reducer {
    /// The arithmetic of `reduction` over `ranks` inputs. Booleans are never scaled.
    pub fn new(dtype: DataType, reduction: Reduction, ranks: usize) -> Self {
        let Reduction { op, prescale, postscale } = reduction;
        if dtype == DataType::Bool {
            let op = if matches!(op, ReduceOp::Sum | ReduceOp::Max) { ReduceOp::Max } else { ReduceOp::Min };
            return Self { dtype, op, prescale: 1.0, postscale: 1.0, divisor: 1 };
        }
        let divisor = if op == ReduceOp::Average { ranks } else { 1 };
        Self { dtype, op, prescale, postscale, divisor }
    }

    pub(crate) fn dtype(&self) -> DataType {
        self.dtype
    }

    /// Scales one rank's input.
    pub fn prepare(&self, data: &mut [u8]) {
        self.scale(data, self.prescale, 1);
    }

    /// Writes to `result` the reduction of all ranks' prepared `inputs`, in their order.
    pub fn fold<'a>(&self, result: &mut [u8], mut inputs: impl Iterator<Item = &'a [u8]>) {
        let Some(first) = inputs.next() else { return };
        if self.dtype.is_half_precision() {
            let mut total = vec![0.0; result.len() / 2];
            self.widen(&mut total, first);
            inputs.for_each(|input| self.accumulate(&mut total, input));
            self.finish_accumulated(result, &mut total);
        } else {
            result.copy_from_slice(first);
            inputs.for_each(|input| self.combine(result, input));
            self.finish(result);
        }
    }

    /// The whole allreduce, given another way to `combine` all ranks' bytes. That gets half precision as float32.
    pub fn around<E>(
        &self,
        data: &mut [u8],
        combine: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.prepare(data);
        if !self.dtype.is_half_precision() {
            return combine(data).map(|()| self.finish(data));
        }
        let mut total = vec![0.0; data.len() / 2];
        self.widen(&mut total, data);
        combine(cast_slice_mut(&mut total)).map(|()| self.finish_accumulated(data, &mut total))
    }

    /// In half precision this rounds each partial result. `accumulate` does not.
    pub(crate) fn combine(&self, into: &mut [u8], from: &[u8]) {
        by_type!(self.dtype, combine(self.op, into, from), {
            let mut theirs = from.chunks(2 * BLOCK);
            self.in_float32(into, |mine| self.accumulate(mine, theirs.next().unwrap_or_default()));
        });
    }

    /// Turns the combination of all inputs into the result.
    pub(crate) fn finish(&self, data: &mut [u8]) {
        self.scale(data, self.postscale, self.divisor);
    }

    /// Combines with the last missing input, and leaves the result in both. A sum takes one pass.
    pub(crate) fn complete_both(&self, mine: &mut [u8], theirs: &mut [u8]) {
        let in_turn = |mine: &mut [u8], theirs: &mut [u8]| {
            self.combine(mine, theirs);
            self.finish(mine);
            theirs.copy_from_slice(mine);
        };
        if matches!(self.op, ReduceOp::Average | ReduceOp::Sum) {
            by_type!(
                self.dtype,
                sum_into_both(mine, theirs, self.postscale, self.divisor),
                in_turn(mine, theirs)
            );
        } else {
            in_turn(mine, theirs);
        }
    }

    pub(crate) fn widen(&self, into: &mut [f32], halves: &[u8]) {
        match self.dtype {
            DataType::Bfloat16 => widen::<bf16>(into, halves),
            _ => widen::<f16>(into, halves),
        }
    }

    pub(crate) fn accumulate(&self, total: &mut [f32], halves: &[u8]) {
        let mut block = [0.0; BLOCK];
        for (total, halves) in total.chunks_mut(BLOCK).zip(halves.chunks(2 * BLOCK)) {
            let wide = &mut block[..total.len()];
            self.widen(wide, halves);
            combine::<f32>(self.op, cast_slice_mut(total), cast_slice(wide));
        }
    }

    pub(crate) fn finish_accumulated(&self, halves: &mut [u8], total: &mut [f32]) {
        scale::<f32>(cast_slice_mut(total), self.postscale, self.divisor);
        self.narrow(halves, total);
    }

    /// From float32 that may be unaligned.
    pub(crate) fn narrow_bytes(&self, halves: &mut [u8], floats: &[u8]) {
        let mut block = [0.0_f32; BLOCK];
        for (halves, floats) in halves.chunks_mut(2 * BLOCK).zip(floats.chunks(4 * BLOCK)) {
            let wide = &mut block[..floats.len() / 4];
            cast_slice_mut(wide).copy_from_slice(floats);
            self.narrow(halves, wide);
        }
    }

    pub(crate) fn widen_bytes(&self, floats: &mut [u8], halves: &[u8]) {
        let mut block = [0.0_f32; BLOCK];
        for (floats, halves) in floats.chunks_mut(4 * BLOCK).zip(halves.chunks(2 * BLOCK)) {
            let wide = &mut block[..halves.len() / 2];
            self.widen(wide, halves);
            floats.copy_from_slice(cast_slice(wide));
        }
    }

    fn narrow(&self, halves: &mut [u8], from: &[f32]) {
        match self.dtype {
            DataType::Bfloat16 => narrow::<bf16>(halves, from),
            _ => narrow::<f16>(halves, from),
        }
    }

    fn scale(&self, data: &mut [u8], factor: f64, divisor: usize) {
        if factor != 1.0 || divisor != 1 {
            by_type!(
                self.dtype,
                scale(data, factor, divisor),
                self.in_float32(data, |wide| scale::<f32>(cast_slice_mut(wide), factor, divisor))
            );
        }
    }

    fn in_float32(&self, halves: &mut [u8], mut change: impl FnMut(&mut [f32])) {
        let mut block = [0.0; BLOCK];
        for halves in halves.chunks_mut(2 * BLOCK) {
            let wide = &mut block[..halves.len() / 2];
            self.widen(wide, halves);
            change(wide);
            self.narrow(halves, wide);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold<T: Pod>(dtype: DataType, op: ReduceOp, inputs: &[T]) -> T {
        let mut result = T::zeroed();
        Reducer::new(dtype, op.into(), inputs.len())
            .fold(bytemuck::bytes_of_mut(&mut result), inputs.iter().map(bytes_of));
        result
    }

    #[test]
    fn an_integer_average_is_exact_and_truncates_toward_zero() {
        assert_eq!(fold(DataType::Int32, ReduceOp::Average, &[1_i32; 49]), 1);
        assert_eq!(fold(DataType::Int32, ReduceOp::Average, &[-3_i32, -4]), -3);
        assert_eq!(fold(DataType::Int64, ReduceOp::Average, &[(1_i64 << 60) + 1; 3]), (1 << 60) + 1);
    }

    #[test]
    fn min_and_max_keep_nan_and_do_not_depend_on_order() {
        for op in [ReduceOp::Min, ReduceOp::Max] {
            assert!(fold(DataType::Float32, op, &[1.0, f32::NAN]).is_nan());
            assert!(fold(DataType::Float32, op, &[f32::NAN, 1.0]).is_nan());
            let [one, other] =
                [[0.0_f32, -0.0], [-0.0, 0.0]].map(|zeros| fold(DataType::Float32, op, &zeros));
            assert_eq!(one.to_bits(), other.to_bits());
        }
    }

    #[test]
    fn half_precision_is_summed_in_float32() {
        for value in [30000.0, 2.0_f32.powi(-24)].map(f16::from_f32) {
            assert_eq!(fold(DataType::Float16, ReduceOp::Average, &[value; 4]), value);
        }
    }
}
