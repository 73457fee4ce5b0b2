//! What a rank can tell is wrong with a request without asking the others.

use std::sync::Arc;

use roundel_collectives::{DataType, Rank, ReduceOp};

use crate::operation::{Operation, SetId};
use crate::request::Signature;
use crate::tensor::Tensor;

/// Checks a request's tensors against its operation.
pub(crate) fn tensors(signature: &Signature, tensors: &mut [Tensor]) -> Result<(), &'static str> {
    if matches!(signature.operation, Operation::Alltoall { .. }) && tensors.len() != 1 {
        return Err("it takes one tensor.");
    }
    for tensor in tensors {
        if tensor.is_on_device() != signature.on_device {
            return Err("all tensors of a group must be on the same device.");
        }
        if tensor.buffer.host_memory().is_some_and(|memory| memory.length() != tensor.layout.bytes()) {
            return Err("the tensor's memory does not fit its shape.");
        }
        match &signature.operation {
            Operation::Allgather | Operation::Alltoall { .. } | Operation::Reducescatter(_)
                if tensor.layout.shape.is_empty() =>
            {
                return Err("a scalar has no first dimension to join or split along. Reshape it to [1].");
            }
            operation
                if operation
                    .reduction()
                    .is_some_and(|how| !(how.prescale.is_finite() && how.postscale.is_finite())) =>
            {
                return Err("the prescale and postscale factors must be finite.");
            }
            Operation::Compressed(..) if signature.on_device || tensor.layout.dtype != DataType::Float32 => {
                return Err("only float32 in host memory is compressed as it is sent.");
            }
            Operation::Allreduce(reduction) | Operation::Reducescatter(reduction)
                if tensor.layout.dtype == DataType::Bool
                    && (reduction.op == ReduceOp::Average
                        || reduction.prescale != 1.0
                        || reduction.postscale != 1.0) =>
            {
                return Err(
                    "averaging or scaling booleans is not supported. Use Max for any, or Min for all.",
                );
            }
            _ => {}
        }
    }
    Ok(())
}

/// Checks a request against the members of its process set.
pub(crate) fn ranks(signature: &Signature, me: Rank, sets: &[Arc<[Rank]>]) -> Result<(), String> {
    let members = sets.get(signature.set.0).filter(|members| members.binary_search(&me).is_ok());
    let members = members.ok_or_else(|| format!("rank {me} is not a member of the provided process set."))?;
    match &signature.operation {
        Operation::Broadcast { root } if members.binary_search(root).is_err() => Err(format!(
            "invalid root rank {root}: it is not among the {} ranks that take part.",
            members.len()
        )),
        Operation::Alltoall { splits } => {
            let rows = signature.layouts[0].rows();
            let ranks = members.len();
            match splits {
                None if rows % ranks != 0 => {
                    Err(format!("{rows} rows do not divide among {ranks} ranks. Pass splits."))
                }
                Some(splits) if splits.len() != ranks => {
                    Err(format!("splits needs {ranks} entries, not {}.", splits.len()))
                }
                Some(splits) if splits.iter().fold(0, |sum, split| split.saturating_add(sum)) > rows => {
                    Err(format!("the splits add up to more than the tensor's {rows} rows."))
                }
                _ => Ok(()),
            }
        }
        Operation::Join | Operation::AddProcessSet { .. } | Operation::RemoveProcessSet(_)
            if signature.set != SetId::GLOBAL =>
        {
            Err("only the global process set can do this.".into())
        }
        Operation::RemoveProcessSet(set) if *set == SetId::GLOBAL => {
            Err("the global process set stays.".into())
        }
        Operation::AddProcessSet { ranks }
            if !ranks.is_sorted_by(|one, next| one < next)
                || ranks.last().is_none_or(|last| last.0 >= members.len()) =>
        {
            Err(format!("a process set needs distinct ranks below {}, in order.", members.len()))
        }
        _ => Ok(()),
    }
}
