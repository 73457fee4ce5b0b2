//! Finds why the ranks' requests cannot run together, and says it so that the user can mend it.

use std::sync::Arc;

use crate::caller::Caller;
use crate::describe::{ranks, variants};
use crate::error::Error;
use crate::matcher::MatchedOp;
use crate::operation::Operation;
use crate::request::Signature;
use crate::tensor::Layout;

const SAME_CALLS: &str = "Make the same calls on every rank.";
const NAME_THE_CALLS: &str = "calls with no name meet in the order in which they are made, and several \
    threads are making them. Give each call its own name, as in name=\"loss\".";
const SAME_MODEL: &str = "Build the same model on every rank.";

/// The error that every rank gets, or `None` if the operation can run.
pub(crate) fn find<Own>(op: &MatchedOp<Own>) -> Option<Error> {
    let signature = &op.signature;
    if comes_from_several_threads(op) {
        return Some(Error::Rejected(format!("{signature}: {NAME_THE_CALLS}")));
    }
    let identical = op.participants().all(|(_, submission)| Arc::ptr_eq(&submission.signature, signature));
    if !identical && let Some(problem) = disagreement(op) {
        return Some(Error::Rejected(format!("{signature}: {problem}")));
    }
    conflict_with_join(op).map(|problem| Error::Joined(format!("{signature}: {problem}")))
}

fn comes_from_several_threads<Own>(op: &MatchedOp<Own>) -> bool {
    let first = op.signature.caller;
    let mut callers = op.participants().map(|(_, submission)| submission.signature.caller);
    op.members.len() > 1 && callers.any(|caller| caller == Caller::Racing || caller != first)
}

fn disagreement<Own>(op: &MatchedOp<Own>) -> Option<String> {
    let compare = |what: &str, advice: &str, aspect: &dyn Fn(&Signature) -> String| {
        let values = op.participants().map(|(rank, submission)| (rank, aspect(&submission.signature)));
        Some(format!("Mismatched {what}: {}. {advice}", variants(values)?))
    };
    let (parameter, advice) = match op.signature.operation {
        Operation::Broadcast { .. } => ("root ranks", "Name the same root on every rank."),
        Operation::AddProcessSet { .. } | Operation::RemoveProcessSet(_) => ("process sets", SAME_CALLS),
        _ => ("reduction operation", SAME_CALLS),
    };
    let ragged = op.signature.operation.gathers_rows();
    compare("operations", SAME_CALLS, &|signature| signature.operation.verb().into())
        .or_else(|| compare(parameter, advice, &main_parameter))
        .or_else(|| compare("prescale and/or postscale factors", SAME_CALLS, &scales))
        .or_else(|| compare("group sizes", SAME_CALLS, &|signature| signature.layouts.len().to_string()))
        .or_else(|| {
            let place = |signature: &Signature| if signature.on_device { "GPU" } else { "CPU" }.into();
            compare("CPU/GPU device selection", "Keep the tensor on one kind of device.", &place)
        })
        .or_else(|| {
            let manner =
                |signature: &Signature| if signature.is_captured { "captured" } else { "run" }.into();
            compare("use of CUDA graphs", "Capture and replay on every rank.", &manner)
        })
        .or_else(|| {
            (0..op.signature.layouts.len()).find_map(|index| {
                let which = if op.signature.layouts.len() > 1 {
                    format!(" of tensor {index}")
                } else {
                    String::new()
                };
                let dtype = |signature: &Signature| signature.layouts[index].dtype.to_string();
                let shape = |signature: &Signature| shape(&signature.layouts[index], ragged);
                compare(&format!("data types{which}"), SAME_MODEL, &dtype)
                    .or_else(|| compare(&format!("tensor shapes{which}"), SAME_MODEL, &shape))
            })
        })
}

fn conflict_with_join<Own>(op: &MatchedOp<Own>) -> Option<String> {
    let signature = &op.signature;
    let joined: Vec<_> = op.missing_ranks().collect();
    let needs_everyone = signature.is_captured
        || !matches!(
            signature.operation,
            Operation::Allreduce(_)
                | Operation::Adasum { .. }
                | Operation::Compressed(..)
                | Operation::Barrier
        );
    (needs_everyone && !joined.is_empty())
        .then(|| format!("not supported with Join, which {} called.", ranks(&joined)))
}

fn main_parameter(signature: &Signature) -> String {
    match &signature.operation {
        Operation::Allreduce(reduction) | Operation::Reducescatter(reduction) => {
            format!("{:?}", reduction.op)
        }
        Operation::Adasum { .. } => "Adasum".into(),
        Operation::Compressed(reduction, wire) => format!("{:?} in {wire}", reduction.op),
        Operation::RemoveProcessSet(set) => set.0.to_string(),
        Operation::Broadcast { root } => root.to_string(),
        Operation::AddProcessSet { ranks: members } => format!("({})", ranks(members)),
        _ => String::new(),
    }
}

fn scales(signature: &Signature) -> String {
    let reduction = signature.operation.reduction();
    reduction
        .map(|reduction| format!("{} and {}", reduction.prescale, reduction.postscale))
        .unwrap_or_default()
}

fn shape(layout: &Layout, ragged: bool) -> String {
    let extent =
        |(axis, extent): (usize, &usize)| if ragged && axis == 0 { "*".into() } else { extent.to_string() };
    format!("[{}]", layout.shape.iter().enumerate().map(extent).collect::<Vec<_>>().join(", "))
}
