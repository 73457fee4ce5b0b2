//! The fast path: a small blocking allreduce on an idle engine, with no allocation.
//!
//! It says in its round what any request would. If all ranks have said the same and nothing else, no
//! matching is needed. Otherwise it turns into an ordinary request, so other ranks see no difference.

use roundel_collectives::{DataType, Reduction};

use crate::caller::Caller;
use crate::handle::Handle;
use crate::inline::MAX_PAYLOAD_BYTES_BETWEEN_TWO_HOSTS;
use crate::operation::{Operation, SetId};
use crate::pending::PendingOp;
use crate::request::Signature;
use crate::tensor::{Buffer, Layout, Tensor};
use crate::tracker::OpId;

/// A call with a longer signature takes the ordinary path.
pub(crate) const MAX_FAST_SIGNATURE_BYTES: usize = 256;

/// An allreduce in place among all ranks, of memory that the caller holds until it returns.
pub struct SmallAllreduce<'a> {
    /// As in a [`Request`](crate::Request).
    pub name: Option<&'a str>,
    /// What to compute.
    pub reduction: Reduction,
    /// The type of the elements.
    pub dtype: DataType,
    /// Their shape.
    pub shape: &'a [usize],
    /// The elements.
    pub data: &'a mut [u8],
}

impl SmallAllreduce<'_> {
    /// The fast path takes no larger one, on any layout of ranks.
    pub const MAX_BYTES: usize = MAX_PAYLOAD_BYTES_BETWEEN_TWO_HOSTS;

    pub(crate) fn caller(&self) -> Caller {
        Caller::current(self.name, &Operation::Allreduce(self.reduction))
    }

    /// The one place that spells out its signature, whether that borrows or owns.
    fn signature<Name, Layouts>(&self, name: Option<Name>, layouts: Layouts) -> Signature<Name, Layouts> {
        Signature {
            set: SetId::GLOBAL,
            name,
            operation: Operation::Allreduce(self.reduction),
            layouts,
            on_device: false,
            is_captured: false,
            caller: self.caller(),
        }
    }

    /// Encodes its signature in `space`, if that is large enough.
    pub(crate) fn encode_signature<'b>(&self, space: &'b mut [u8]) -> Option<&'b mut [u8]> {
        // A tuple is encoded like a struct with the same fields, here `Layout`. A test holds the two equal.
        let layouts = [(self.dtype, self.shape)];
        postcard::to_slice(&self.signature(self.name, &layouts[..]), space).ok()
    }

    /// The ordinary request that it falls back to, after its round has announced it. That has a copy of
    /// the data, since it goes on if its caller is interrupted.
    pub(crate) fn to_pending_op(&self) -> PendingOp {
        let layout = Layout { dtype: self.dtype, shape: self.shape.into() };
        PendingOp {
            signature: self.signature(self.name.map(String::from), vec![layout.clone()]),
            encoded: Vec::new(),
            tensors: vec![Tensor { layout, buffer: Buffer::Host(Box::new(self.data.to_vec())) }],
            ready: Vec::new(),
            allocator: None,
            handle: Handle::default(),
            op_id: OpId::default(),
        }
    }
}

pub(crate) enum FastPathOutcome {
    /// Nothing was sent.
    Declined,
    /// The call's data holds the result.
    Done,
    /// It has become an ordinary request.
    FellBack(Handle),
}

#[cfg(test)]
mod tests {
    use roundel_collectives::ReduceOp;

    use super::*;

    #[test]
    fn the_fast_path_finds_the_cache_entry_of_the_same_ordinary_request() {
        for (name, shape) in [(Some("loss"), &[2, 300][..]), (None, &[])] {
            let reduction = ReduceOp::Average.into();
            let call = SmallAllreduce { name, reduction, dtype: DataType::Float32, shape, data: &mut [] };
            let ordinary = call.to_pending_op().signature.encode().unwrap();
            assert_eq!(call.encode_signature(&mut [0; MAX_FAST_SIGNATURE_BYTES]).unwrap(), ordinary);
        }
    }
}
