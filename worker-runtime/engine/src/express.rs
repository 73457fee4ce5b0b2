//! The shortest way for a small blocking allreduce on an idle engine.
//!
//! It says in its round what any request would. If all ranks have said the same and nothing else, no
//! matching is needed. Otherwise it turns into an ordinary request, so other ranks see no difference.

use roundel_collectives::{DataType, Reduction};

use crate::caller::Caller;
use crate::driver::Job;
use crate::request::Signature;
use crate::tracker::OpId;
use crate::{Buffer, Handle, Layout, Operation, SetId, Tensor};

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
    pub(crate) fn caller(&self) -> Caller {
        Caller::current(self.name, &Operation::Allreduce(self.reduction))
    }

    /// The bytes of its [`Signature`], without making one.
    pub(crate) fn encode<'b>(&self, room: &'b mut [u8]) -> Option<&'b mut [u8]> {
        let layouts = &[(self.dtype, self.shape)][..];
        postcard::to_slice(
            &(SetId::GLOBAL, self.name, Operation::Allreduce(self.reduction), layouts, false, self.caller()),
            room,
        )
        .ok()
    }

    /// It has a copy of the data, since it goes on if its caller is interrupted.
    pub(crate) fn job(&self, handle: Handle) -> Job {
        let layout = Layout { dtype: self.dtype, shape: self.shape.into() };
        let signature = Signature {
            set: SetId::GLOBAL,
            name: self.name.map(String::from),
            operation: Operation::Allreduce(self.reduction),
            layouts: vec![layout.clone()],
            on_device: false,
            caller: self.caller(),
        };
        let tensors = vec![Tensor { layout, buffer: Buffer::Host(Box::new(self.data.to_vec())) }];
        Job {
            signature,
            encoded: Vec::new(),
            tensors,
            ready: Vec::new(),
            allocator: None,
            outputs: Vec::new(),
            handle: Some(handle),
            op_id: OpId::default(),
        }
    }
}

pub(crate) enum Trip {
    /// Nothing was sent.
    Declined,
    Done,
    /// It has become an ordinary request.
    Diverted(Handle),
}
