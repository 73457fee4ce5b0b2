//! Bytes that lie in several places, and count as one buffer.

use std::ops::Range;

/// The concatenation of some slices. Each must hold whole elements.
pub struct Segments<'a> {
    /// Each slice, with its offset in the whole.
    slices: Vec<(usize, &'a mut [u8])>,
    length: usize,
}

impl<'a> FromIterator<&'a mut [u8]> for Segments<'a> {
    fn from_iter<I: IntoIterator<Item = &'a mut [u8]>>(slices: I) -> Self {
        let mut length = 0;
        let with_offset = |slice: &'a mut [u8]| {
            length += slice.len();
            (length - slice.len(), slice)
        };
        let slices = slices.into_iter().filter(|slice| !slice.is_empty()).map(with_offset).collect();
        Self { slices, length }
    }
}

impl Segments<'_> {
    /// The bytes of all slices.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The pieces that `range` consists of, each with its offset in that range.
    pub(crate) fn pieces(&mut self, range: Range<usize>) -> impl Iterator<Item = (usize, &mut [u8])> {
        let Range { start, end } = range;
        let first = self.slices.partition_point(|(offset, slice)| offset + slice.len() <= start);
        self.slices[first..].iter_mut().take_while(move |(offset, _)| *offset < end).map(
            move |(offset, slice)| {
                let from = start.saturating_sub(*offset);
                let to = slice.len().min(end - *offset);
                (*offset + from - start, &mut slice[from..to])
            },
        )
    }

    /// Fills `into` with the bytes from `start` on.
    pub fn read(&mut self, start: usize, into: &mut [u8]) {
        for (at, piece) in self.pieces(start..start + into.len()) {
            into[at..at + piece.len()].copy_from_slice(piece);
        }
    }

    /// Overwrites the bytes from `start` on.
    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        for (at, piece) in self.pieces(start..start + bytes.len()) {
            piece.copy_from_slice(&bytes[at..at + piece.len()]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_read_and_written_as_in_one_buffer() {
        for (start, end) in (0..=9).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut parts = [vec![0, 1, 2], vec![], vec![3], vec![4, 5, 6, 7, 8]];
            let mut segments: Segments<'_> = parts.iter_mut().map(Vec::as_mut_slice).collect();
            let mut read = vec![0; end - start];
            segments.read(start, &mut read);
            assert_eq!(read, (start as u8..end as u8).collect::<Vec<_>>());
            segments.write(start, &vec![99; end - start]);
            let expected = (0..9).map(|at| if (start..end).contains(&at) { 99 } else { at as u8 });
            assert_eq!(parts.concat(), expected.collect::<Vec<_>>());
        }
    }
}
