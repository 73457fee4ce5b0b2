//! Tensors as this crate sees them: a name, a type, a shape, and bytes in row-major order.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// As many as NumPy allows, and one for the bytes of an element.
pub(crate) const MAX_DIMENSIONS: usize = 65;

/// The types that every release of safetensors since 0.4.1 reads, by its names for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, non_camel_case_types, reason = "the names are those of safetensors")]
pub enum Dtype {
    BOOL,
    U8,
    I8,
    F8_E4M3,
    F8_E5M2,
    U16,
    I16,
    F16,
    BF16,
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

impl Dtype {
    /// The type of this name, if there is one. `Debug` gives the name.
    pub fn parse(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    pub(crate) fn bytes(self) -> u64 {
        match self {
            Self::BOOL | Self::U8 | Self::I8 | Self::F8_E4M3 | Self::F8_E5M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// The length of a tensor of `shape`. One that no memory could hold saturates.
    pub(crate) fn bytes_of(self, shape: &[u64]) -> u64 {
        shape.iter().fold(self.bytes(), |bytes, length| bytes.saturating_mul(*length))
    }
}

/// A tensor, or the shard of it that one rank has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// Its path in the state, such as `model.layer.weight`.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// The elements in question, unless that is all of them.
    pub shard: Option<Region>,
}

impl Tensor {
    pub(crate) fn local_shape(&self) -> &[u64] {
        self.shard.as_ref().map_or(&self.shape, |shard| &shard.shape)
    }

    /// The length of the shard, or else of the tensor.
    pub fn bytes(&self) -> u64 {
        self.dtype.bytes_of(self.local_shape())
    }
}

/// A block of a tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The index of its first element.
    pub start: Vec<u64>,
    /// Its length in each dimension.
    pub shape: Vec<u64>,
}

/// Elements that follow one another in two regions. All numbers count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) source: u64,
    pub(crate) target: u64,
    pub(crate) length: u64,
}

impl Region {
    /// `shard`, or else all of a tensor of `shape`.
    pub(crate) fn or_whole(shard: Option<&Self>, shape: &[u64]) -> Self {
        shard.cloned().unwrap_or_else(|| Self { start: vec![0; shape.len()], shape: shape.to_vec() })
    }

    pub(crate) fn lies_in(&self, shape: &[u64]) -> bool {
        let fits = |at: usize| self.start[at].checked_add(self.shape[at]).is_some_and(|end| end <= shape[at]);
        self.start.len() == shape.len() && self.shape.len() == shape.len() && (0..shape.len()).all(fits)
    }

    fn end(&self, dimension: usize) -> u64 {
        self.start[dimension] + self.shape[dimension]
    }

    /// The elements that both have, if there are any.
    pub(crate) fn overlap(&self, other: &Self) -> Option<Self> {
        let (mut start, mut shape) = (Vec::new(), Vec::new());
        for dimension in 0..self.shape.len() {
            let first = self.start[dimension].max(other.start[dimension]);
            let end = self.end(dimension).min(other.end(dimension));
            start.push(first);
            shape.push(end.checked_sub(first).filter(|length| *length > 0)?);
        }
        Some(Self { start, shape })
    }

    /// Where the element at `index` of the tensor lies among those of this region.
    fn position(&self, index: &[u64]) -> u64 {
        (0..index.len()).fold(0, |position, at| position * self.shape[at] + index[at] - self.start[at])
    }

    /// What to copy from this region to `target`, in the order of this one's elements.
    pub(crate) fn spans_to<'a>(&'a self, target: &'a Self) -> impl Iterator<Item = Span> + 'a {
        self.overlap(target).into_iter().flat_map(move |common| {
            // A span covers the last dimension in which the regions differ, and all after it.
            let differs = |at: &usize| common.shape[*at] != self.shape[*at].max(target.shape[*at]);
            let outer = (0..common.shape.len()).rfind(differs).unwrap_or(0);
            let length = common.shape[outer..].iter().product();
            (0..common.shape[..outer].iter().product()).map(move |mut number: u64| {
                let mut index = common.start.clone();
                for at in (0..outer).rev() {
                    index[at] += number % common.shape[at];
                    number /= common.shape[at];
                }
                Span { source: self.position(&index), target: target.position(&index), length }
            })
        })
    }
}

/// Whether `regions`, which lie in a tensor of `shape`, form a grid that has each element exactly once.
pub(crate) fn is_tiled(shape: &[u64], regions: &[Region]) -> bool {
    if shape.contains(&0) {
        return true;
    }
    let mut cells = 1_usize;
    for (dimension, length) in shape.iter().enumerate() {
        let cuts: BTreeSet<_> =
            regions.iter().map(|each| (each.start[dimension], each.end(dimension))).collect();
        let end = cuts
            .iter()
            .try_fold(0, |reached, (start, end)| (*start == reached && end > start).then_some(*end));
        if end != Some(*length) {
            return false;
        }
        cells = cells.saturating_mul(cuts.len());
    }
    let distinct: BTreeSet<_> = regions.iter().map(|each| &each.start).collect();
    distinct.len() == cells && regions.len() == cells
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn region(bounds: &[(u64, u64)]) -> Region {
        let (start, shape) = bounds.iter().copied().unzip();
        Region { start, shape }
    }

    /// The index of each element, in row-major order.
    fn indices(region: &Region) -> Vec<Vec<u64>> {
        (0..region.shape.len()).fold(vec![vec![]], |outer, at| {
            let along = |index: Vec<u64>| {
                (region.start[at]..region.end(at)).map(move |last| [&index[..], &[last]].concat())
            };
            outer.into_iter().flat_map(along).collect()
        })
    }

    proptest! {
        #[test]
        fn spans_pair_the_common_elements_of_two_regions(
            bounds in prop::collection::vec([(0..2_u64, 0..4_u64), (0..2_u64, 0..4_u64)], 0..4),
        ) {
            let [source, target] = [0, 1].map(|side| region(&Vec::from_iter(bounds.iter().map(|each| each[side]))));
            let (from, to) = (indices(&source), indices(&target));
            let place = |(at, index)| Some((at as u64, to.iter().position(|each| each == index)? as u64));
            let expected: Vec<_> = from.iter().enumerate().filter_map(place).collect();
            let pairs = |span: Span| (0..span.length).map(move |at| (span.source + at, span.target + at));
            prop_assert_eq!(Vec::from_iter(source.spans_to(&target).flat_map(pairs)), expected);
        }
    }

    #[test]
    fn shards_must_have_each_element_once() {
        let (top, bottom) = (region(&[(0, 1), (0, 2)]), region(&[(1, 1), (0, 2)]));
        assert!(is_tiled(&[2, 2], &[bottom.clone(), top.clone()]));
        assert!(!is_tiled(&[2, 2], std::slice::from_ref(&top)));
        assert!(!is_tiled(&[2, 2], &[top.clone(), top, bottom]));
        assert!(!is_tiled(&[2, 2], &[region(&[(0, 1), (0, 1)]), region(&[(1, 1), (1, 1)])]));
        assert!(is_tiled(&[], &[region(&[])]) && !is_tiled(&[], &[]));
    }
}
