//! Ways to cut a buffer into ranges.

use std::ops::Range;

use crate::DataType;

/// Cuts `0..bytes` into ranges of `step` bytes. The last may be shorter.
pub(super) fn segments(bytes: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(step).map(move |start| start..bytes.min(start + step))
}

/// Ranges of these lengths, the first from `start`.
pub(super) fn back_to_back(start: usize, lengths: &[usize]) -> Vec<Range<usize>> {
    let after = |end: &mut usize, length: &usize| Some(std::mem::replace(end, *end + length)..*end);
    lengths.iter().scan(start, after).collect()
}

/// Part `index` of `whole` cut into `parts` near-equal runs of whole elements.
pub(super) fn part(whole: &Range<usize>, dtype: DataType, parts: usize, index: usize) -> Range<usize> {
    let elements = whole.len() / dtype.size();
    let edge = |index: usize| whole.start + elements * index / parts * dtype.size();
    edge(index)..edge(index + 1)
}
