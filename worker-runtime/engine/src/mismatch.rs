//! Finds what is wrong with a meeting, and says it so that the user can mend it.

use std::sync::Arc;

use roundel_collectives::Rank;

use crate::caller::Caller;
use crate::matcher::Meeting;
use crate::request::Signature;
use crate::{Error, Layout, Operation};

/// More variants than this would bury the message.
const MOST_VARIANTS: usize = 4;
const SAME_CALLS: &str = "Make the same calls on every rank.";
const NAME_THE_CALLS: &str = "calls with no name meet in the order in which they are made, and several \
    threads are making them. Give each call its own name, as in name=\"loss\".";
const SAME_MODEL: &str = "Build the same model on every rank.";

/// The same text on every rank, or `None` if the operation can run.
pub(crate) fn find<Own>(meeting: &Meeting<Own>) -> Option<Error> {
    let signature = &meeting.signature;
    if comes_from_several_threads(meeting) {
        return Some(Error::Rejected(format!("{signature}: {NAME_THE_CALLS}")));
    }
    let identical = meeting.attendees().all(|(_, submission)| Arc::ptr_eq(&submission.signature, signature));
    match if identical { None } else { disagreement(meeting) } {
        Some(problem) => Some(Error::Rejected(format!("{signature}: {problem}"))),
        None => impossibility(meeting).map(|problem| Error::Joined(format!("{signature}: {problem}"))),
    }
}

fn comes_from_several_threads<Own>(meeting: &Meeting<Own>) -> bool {
    let first = meeting.signature.caller;
    let mut callers = meeting.attendees().map(|(_, submission)| submission.signature.caller);
    meeting.members.len() > 1 && callers.any(|caller| caller == Caller::Racing || caller != first)
}

fn disagreement<Own>(meeting: &Meeting<Own>) -> Option<String> {
    let compare = |what: &str, advice: &str, aspect: &dyn Fn(&Signature) -> String| {
        let values = meeting.attendees().map(|(rank, submission)| (rank, aspect(&submission.signature)));
        Some(format!("Mismatched {what}: {}. {advice}", variants(values)?))
    };
    let (parameter, advice) = match meeting.signature.operation {
        Operation::Broadcast { .. } => ("root ranks", "Name the same root on every rank."),
        Operation::AddProcessSet { .. } | Operation::RemoveProcessSet(_) => ("process sets", SAME_CALLS),
        _ => ("reduction operation", SAME_CALLS),
    };
    let ragged = meeting.signature.operation.is_ragged();
    compare("operations", SAME_CALLS, &|signature| signature.operation.verb().into())
        .or_else(|| compare(parameter, advice, &main_parameter))
        .or_else(|| compare("prescale and/or postscale factors", SAME_CALLS, &scales))
        .or_else(|| compare("group sizes", SAME_CALLS, &|signature| signature.layouts.len().to_string()))
        .or_else(|| {
            let place = |signature: &Signature| if signature.on_device { "GPU" } else { "CPU" }.into();
            compare("CPU/GPU device selection", "Keep the tensor on one kind of device.", &place)
        })
        .or_else(|| {
            (0..meeting.signature.layouts.len()).find_map(|index| {
                let which = if meeting.signature.layouts.len() > 1 {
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

fn impossibility<Own>(meeting: &Meeting<Own>) -> Option<String> {
    let signature = &meeting.signature;
    let joined: Vec<_> = meeting.absentees().collect();
    let needs_everyone = !matches!(
        signature.operation,
        Operation::Allreduce(_) | Operation::Adasum { .. } | Operation::Compressed(..) | Operation::Barrier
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

/// "a on rank 0, b on ranks 1-3", or `None` if all values are equal.
pub(crate) fn variants(values: impl Iterator<Item = (Rank, String)>) -> Option<String> {
    let mut groups: Vec<(String, Vec<Rank>)> = Vec::new();
    let mut more = "";
    for (rank, value) in values {
        match groups.iter().position(|(known, _)| *known == value) {
            Some(index) => groups[index].1.push(rank),
            None if groups.len() < MOST_VARIANTS => groups.push((value, vec![rank])),
            None => more = ", and more",
        }
    }
    let described = groups.iter().map(|(value, holders)| format!("{value} on {}", ranks(holders)));
    (groups.len() > 1).then(|| described.collect::<Vec<_>>().join(", ") + more)
}

fn ranks(sorted: &[Rank]) -> String {
    let run = |run: &[Rank]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = sorted.chunk_by(|one, next| one.0 + 1 == next.0).map(run).collect();
    format!("{} {}", if sorted.len() == 1 { "rank" } else { "ranks" }, runs.join(", "))
}
