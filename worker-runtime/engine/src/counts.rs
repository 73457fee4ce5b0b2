//! How the rows of an allgather, an alltoall or a reducescatter are divided among the ranks.

use std::ops::Range;

use crate::matcher::MatchedOp;
use crate::operation::Operation;
use crate::request::Signature;
use crate::tensor::Layout;

/// Divides `rows` evenly. The first `rows mod ranks` ranks get one more.
fn even(rows: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).map(|position| rows / ranks + usize::from(position < rows % ranks)).collect()
}

/// The rows that the submitter of an alltoall sends to each rank. Other operations have none.
pub(crate) fn sent_rows(signature: &Signature, ranks: usize) -> Vec<usize> {
    match &signature.operation {
        Operation::Alltoall { splits: Some(splits) } => splits.clone(),
        Operation::Alltoall { splits: None } => even(signature.layouts[0].rows(), ranks),
        _ => Vec::new(),
    }
}

/// For each tensor, the rows that each rank gives to the result of the rank at `position`. In a
/// reducescatter, the rows that each rank gets. It is empty for an operation that divides nothing.
pub(crate) fn result_rows<Own>(op: &MatchedOp<Own>, position: usize) -> Vec<Vec<usize>> {
    let ranks = op.members.len();
    let layouts = &op.signature.layouts;
    let signatures = || op.participants().map(|(_, submission)| &submission.signature);
    match op.signature.operation {
        Operation::Allgather => (0..layouts.len())
            .map(|index| signatures().map(|signature| signature.layouts[index].rows()).collect())
            .collect(),
        Operation::Alltoall { .. } => {
            vec![signatures().map(|signature| sent_rows(signature, ranks)[position]).collect()]
        }
        Operation::Reducescatter(_) => layouts.iter().map(|layout| even(layout.rows(), ranks)).collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn in_bytes(rows: &[usize], layout: &Layout) -> Vec<usize> {
    let row: usize = layout.shape.iter().skip(1).product();
    rows.iter().map(|rows| rows * row * layout.dtype.size()).collect()
}

/// Where the rows of the rank at `position` lie.
pub(crate) fn range_of(rows: &[usize], position: usize) -> Range<usize> {
    let start = rows[..position].iter().sum();
    start..start + rows[position]
}
