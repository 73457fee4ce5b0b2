//! Small tensors travel *inline*, as a payload in the round that announces them. Their collective then
//! needs no back end and no further message.

use roundel_collectives::{Mesh, Rank, Reducer};

use crate::backend::{NewBuffer, Results};
use crate::matcher::MatchedOp;
use crate::operation::Operation;
use crate::pending::PendingOp;
use crate::request::Signature;
use crate::tensor::{Buffer, Tensor};

/// A round carries every rank's payload to every rank, so this is shared among them.
const MAX_PAYLOAD_BYTES_PER_ROUND: usize = 32 << 10;
/// Two ranks would swap as many bytes anyway, and across a network the step saved outweighs the copies.
pub(crate) const MAX_PAYLOAD_BYTES_BETWEEN_TWO_HOSTS: usize = 64 << 10;

pub(crate) fn fits_in_round(bytes: usize, mesh: &Mesh) -> bool {
    bytes * mesh.size() <= MAX_PAYLOAD_BYTES_PER_ROUND
        || (mesh.size() == 2 && bytes <= MAX_PAYLOAD_BYTES_BETWEEN_TWO_HOSTS && mesh.spans_hosts())
}

/// The data that travels with a request's signature, if any does.
pub(crate) fn payload<'a>(signature: &Signature, tensors: &'a mut [Tensor], mesh: &Mesh) -> Option<&'a [u8]> {
    let [tensor] = tensors else { return None };
    let is_needed_by_all = match signature.operation {
        Operation::Allreduce(_) | Operation::Allgather => true,
        Operation::Broadcast { root } => root == mesh.rank(),
        _ => false,
    };
    (is_needed_by_all && !signature.on_device && fits_in_round(tensor.layout.bytes(), mesh))
        .then(|| &*tensor.host_bytes())
}

fn payloads<Own>(op: &MatchedOp<Own>) -> impl Iterator<Item = &[u8]> {
    op.participants().filter_map(|(_, submission)| submission.payload.as_deref())
}

/// Whether every member has sent a payload.
pub(crate) fn has_all_payloads<Own>(op: &MatchedOp<Own>) -> bool {
    payloads(op).count() == op.members.len()
}

/// Whether the rounds have brought all the data that the operation needs.
pub(crate) fn is_inline<Own>(op: &MatchedOp<Own>) -> bool {
    match op.signature.operation {
        Operation::Broadcast { .. } => payloads(op).next().is_some(),
        _ => has_all_payloads(op),
    }
}

/// Computes the result of an operation that [is inline](is_inline). An allgather's goes to `output`,
/// if there is one.
pub(crate) fn run(op: &mut MatchedOp<PendingOp>, me: Rank, output: Option<&mut Buffer>) -> Results {
    let mut results = Results::default();
    let Some(tensor) = op.own.as_mut().and_then(|own| own.tensors.first_mut()) else { return results };
    let payloads = op.submissions.iter_mut().flatten().filter_map(|submission| submission.payload.as_mut());
    match (&op.signature.operation, output) {
        (Operation::Allreduce(reduction), _) => {
            let reducer = Reducer::new(tensor.layout.dtype, *reduction, op.members.len());
            let inputs = payloads.map(|payload| {
                reducer.prepare(payload);
                &payload[..]
            });
            reducer.fold(tensor.host_bytes(), inputs);
        }
        (Operation::Allgather, Some(output)) => concatenate(payloads, output.host_bytes()),
        (Operation::Allgather, None) => {
            let payloads: Vec<_> = payloads.map(|payload| &payload[..]).collect();
            results.new_buffers.push(NewBuffer::Host(payloads.concat()));
        }
        (Operation::Broadcast { root }, _) if *root == me => {}
        // The only payload is the root's.
        (Operation::Broadcast { .. }, _) => concatenate(payloads, tensor.host_bytes()),
        (operation, _) => unreachable!("{operation:?} has no payload"),
    }
    results
}

fn concatenate<'a>(payloads: impl Iterator<Item = &'a mut Vec<u8>>, output: &mut [u8]) {
    let mut start = 0;
    for payload in payloads {
        output[start..start + payload.len()].copy_from_slice(payload);
        start += payload.len();
    }
}
