//! How a collective's rows are divided among the ranks, whichever back end moves them.

use std::ops::Range;

use crate::matcher::Meeting;
use crate::request::Signature;
use crate::{Layout, Operation};

/// The first `rows mod ranks` ranks get one more.
fn even(rows: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).map(|position| rows / ranks + usize::from(position < rows % ranks)).collect()
}

/// The rows that an alltoall's submitter sends to each rank.
pub(crate) fn sent(signature: &Signature, ranks: usize) -> Vec<usize> {
    match &signature.operation {
        Operation::Alltoall { splits: Some(splits) } => splits.clone(),
        _ => even(signature.layouts[0].rows(), ranks),
    }
}

/// For tensor `index`, the rows that each rank gives to the result of the rank at `position`. In a
/// reducescatter, the rows that each rank gets.
pub(crate) fn rows<Own>(meeting: &Meeting<Own>, index: usize, position: usize) -> Vec<usize> {
    let (signatures, ranks) =
        (meeting.attendees().map(|(_, submission)| &submission.signature), meeting.members.len());
    match meeting.signature.operation {
        Operation::Allgather => signatures.map(|signature| signature.layouts[index].rows()).collect(),
        Operation::Alltoall { .. } => signatures.map(|signature| sent(signature, ranks)[position]).collect(),
        Operation::Reducescatter(_) => even(meeting.signature.layouts[index].rows(), ranks),
        _ => Vec::new(),
    }
}

pub(crate) fn in_bytes(rows: &[usize], layout: &Layout) -> Vec<usize> {
    let row: usize = layout.shape.iter().skip(1).product();
    rows.iter().map(|rows| rows * row * layout.dtype.size()).collect()
}

/// Where the share of the rank at `position` lies.
pub(crate) fn own(rows: &[usize], position: usize) -> Range<usize> {
    let start = rows[..position].iter().sum();
    start..start + rows[position]
}
