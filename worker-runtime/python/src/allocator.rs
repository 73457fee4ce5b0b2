//! Lets the engine allocate a collective's outputs by calling Python.
//!
//! The call takes the GIL on whichever thread drives the engine. That cannot deadlock, because every
//! function of this module that waits for the engine, or stops it, lets go of the GIL first.

use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;
use roundel_engine::{AllocationError, Buffer, Layout, OutputAllocator, Tensor};

use crate::tensor::TensorRef;

/// Calls `allocate(index, shape)`, which makes a tensor, keeps it, and returns its `TensorRef`.
pub(crate) struct PythonAllocator {
    allocate: Py<PyAny>,
    /// The stream of each input. Its output belongs to that one, whichever thread allocates it.
    streams: Vec<Option<usize>>,
}

impl PythonAllocator {
    pub(crate) fn new(allocate: Py<PyAny>, inputs: &[Tensor]) -> Self {
        let stream = |input: &Tensor| match &input.buffer {
            Buffer::Device(memory) => Some(memory.stream),
            Buffer::Host(_) => None,
        };
        Self { allocate, streams: inputs.iter().map(stream).collect() }
    }

    fn call(&self, py: Python<'_>, index: usize, layout: &Layout) -> PyResult<Tensor> {
        let call = || self.allocate.bind(py).call1((index, &layout.shape));
        let output = match call() {
            // Ctrl-C surfaces in any Python code on the main thread. The other ranks have begun the
            // collective, so finish the allocation, and raise the signal again for the script.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                let output = call()?;
                py.import("_thread")?.call_method0("interrupt_main")?;
                output
            }
            result => result?,
        };
        output.cast::<TensorRef>()?.get().for_writing(py)
    }
}

impl OutputAllocator for PythonAllocator {
    fn allocate(&self, index: usize, layout: &Layout, _: Option<u32>) -> Result<Buffer, AllocationError> {
        let mut output = Python::try_attach(|py| {
            self.call(py, index, layout).map_err(|error| allocation_error(py, error))
        })
        .ok_or_else(|| AllocationError::Other("Python is exiting.".into()))??;
        if output.layout != *layout {
            return Err(AllocationError::Other(format!("it needs {layout:?}, not {:?}.", output.layout)));
        }
        if let (Buffer::Device(memory), Some(stream)) = (&mut output.buffer, self.streams[index]) {
            memory.stream = stream;
        }
        Ok(output.buffer)
    }
}

fn allocation_error(py: Python<'_>, error: PyErr) -> AllocationError {
    let message = error.to_string();
    if !error.is_instance_of::<PyException>(py) {
        // A signal handler has asked for an exit. That stays set for this thread's own wait to raise.
        error.restore(py);
        return AllocationError::Other(message);
    }
    let is_out_of_memory = py
        .import("horovod.common.exceptions")
        .and_then(|exceptions| exceptions.call_method1("_is_out_of_memory", (error.value(py),))?.is_truthy());
    match is_out_of_memory {
        Ok(true) => AllocationError::OutOfMemory(message),
        _ => AllocationError::Other(message),
    }
}
