//! One run of a kernel: its inputs and outputs.

use std::ffi::c_int;
use std::ptr::null_mut;

use roundel_collectives::DataType;
use roundel_engine::{AllocationError, Buffer, HostMemory, Layout, OutputAllocator, Tensor};

use super::api::{Object, api};
use super::status::{Failure, Result, checked};

/// The value of `TF_DataType`.
fn code(dtype: DataType) -> c_int {
    match dtype {
        DataType::Float32 => 1,
        DataType::Float64 => 2,
        DataType::Int32 => 3,
        DataType::Uint8 => 4,
        DataType::Int16 => 5,
        DataType::Int8 => 6,
        DataType::Int64 => 9,
        DataType::Bool => 10,
        DataType::Bfloat16 => 14,
        DataType::Uint16 => 17,
        DataType::Float16 => 19,
    }
}

/// A counted reference to a tensor in host memory.
pub(super) struct HostTensor {
    tensor: Object,
    pub(super) layout: Layout,
}

// SAFETY: TensorFlow counts references atomically, and binds no tensor to a thread.
unsafe impl Send for HostTensor {}

impl HostMemory for HostTensor {
    fn bytes(&mut self) -> &mut [u8] {
        match self.layout.bytes() {
            0 => &mut [],
            // SAFETY: the kernels are for the CPU, the layout is the tensor's own, and the reference
            // keeps it alive. Only outputs are written to, and nothing else sees those yet.
            length => unsafe { std::slice::from_raw_parts_mut((api().TF_TensorData)(self.tensor), length) },
        }
    }
}

impl Drop for HostTensor {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the reference.
        unsafe { (api().TF_DeleteTensor)(self.tensor) }
    }
}

impl From<HostTensor> for Tensor {
    fn from(tensor: HostTensor) -> Self {
        Self { layout: tensor.layout.clone(), buffer: Buffer::Host(Box::new(tensor)) }
    }
}

/// Which run of which loop a kernel is in.
pub(super) struct Iteration {
    pub(super) frame: u64,
    pub(super) number: i64,
}

/// A `TF_OpKernelContext`.
#[derive(Clone, Copy)]
pub(super) struct Context(Object);

// SAFETY: an asynchronous kernel may finish on any thread, and one thread at a time uses its context.
unsafe impl Send for Context {}
// SAFETY: the engine holds a copy as an allocator, but only the thread that runs the collective calls
// it, between the kernel's submission and its callback.
unsafe impl Sync for Context {}

fn extents(layout: &Layout) -> Vec<i64> {
    layout.shape.iter().map(|extent| *extent as i64).collect()
}

impl Context {
    /// # Safety
    /// `context` is a `TF_OpKernelContext`. No copy of the result is used after the kernel has ended.
    pub(super) unsafe fn new(context: Object) -> Self {
        Self(context)
    }

    pub(super) fn input_count(self) -> usize {
        // SAFETY: the context is live.
        unsafe { (api().TF_NumInputs)(self.0) as usize }
    }

    pub(super) fn iteration(self) -> Iteration {
        // SAFETY: the context is live.
        unsafe { Iteration { frame: (api().TF_GetFrameId)(self.0), number: (api().TF_GetIterId)(self.0) } }
    }

    pub(super) fn input(self, index: usize) -> Result<HostTensor> {
        let (api, mut tensor) = (api(), null_mut());
        // SAFETY: the context is live, and TensorFlow checks the index. Then the tensor is live too.
        let (found, shape) = unsafe {
            checked(|status| (api.TF_GetInput)(self.0, index as c_int, &raw mut tensor, status))?;
            let shape = (0..(api.TF_NumDims)(tensor)).map(|axis| (api.TF_Dim)(tensor, axis) as usize);
            ((api.TF_TensorType)(tensor), shape.collect())
        };
        let mut input = HostTensor { tensor, layout: Layout { dtype: DataType::Bool, shape } };
        let dtype = DataType::ALL.into_iter().find(|dtype| code(*dtype) == found);
        input.layout.dtype = dtype.ok_or_else(|| Failure::invalid("This data type is not supported."))?;
        Ok(input)
    }

    /// Output `index`, with the values of that input. It takes the input's memory if nothing else has it.
    pub(super) fn output_from_input(self, index: usize) -> Result<HostTensor> {
        let layout = self.input(index)?.layout.clone();
        let (extents, slot, mut forwarded) = (extents(&layout), index as c_int, -1);
        // SAFETY: the context is live, and each pointer has as many elements as is said.
        let tensor = checked(|status| unsafe {
            let (shape, axes) = (extents.as_ptr(), extents.len() as c_int);
            let forward = api().TF_ForwardInputOrAllocateOutput;
            forward(self.0, &raw const slot, 1, slot, shape, axes, &raw mut forwarded, status)
        })?;
        let mut output = HostTensor { tensor, layout };
        if forwarded < 0 {
            output.bytes().copy_from_slice(self.input(index)?.bytes());
        }
        Ok(output)
    }

    /// Has TensorFlow allocate output `index`.
    fn allocate_output(self, index: usize, layout: Layout) -> Result<HostTensor> {
        let extents = extents(&layout);
        // SAFETY: the context is live, and the shape has as many elements as is said.
        let tensor = checked(|status| unsafe {
            let (shape, axes) = (extents.as_ptr(), extents.len() as c_int);
            let allocate = api().TF_AllocateOutput;
            allocate(self.0, index as c_int, code(layout.dtype), shape, axes, layout.bytes(), status)
        })?;
        Ok(HostTensor { tensor, layout })
    }

    /// Sets output `index` to a copy of `bytes`, which must fit `layout`.
    pub(super) fn set_output(self, index: usize, layout: Layout, bytes: &[u8]) -> Result<()> {
        self.allocate_output(index, layout)?.bytes().copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn set_integers(self, index: usize, shape: Vec<usize>, values: &[usize]) -> Result<()> {
        let bytes: Vec<_> = values.iter().flat_map(|value| (*value as i32).to_ne_bytes()).collect();
        self.set_output(index, Layout { dtype: DataType::Int32, shape }, &bytes)
    }

    /// Records a failure, if there is one.
    pub(super) fn set_status(self, result: Result<()>) {
        if let Err(failure) = result {
            // SAFETY: the context and the status are live.
            failure.report(|status| unsafe { (api().TF_OpKernelContext_Failure)(self.0, status) });
        }
    }
}

/// The engine writes the result for input `index` straight into output `index`.
impl OutputAllocator for Context {
    fn allocate(
        &self,
        index: usize,
        layout: &Layout,
        _: Option<u32>,
    ) -> std::result::Result<Buffer, AllocationError> {
        // The type and the index are the op's own, so lack of memory is the one way to fail.
        match self.allocate_output(index, layout.clone()) {
            Ok(output) => Ok(Buffer::Host(Box::new(output))),
            Err(failure) => Err(AllocationError::OutOfMemory(failure.message)),
        }
    }
}
