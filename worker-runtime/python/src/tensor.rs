//! Memory that a framework lends to the engine.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use roundel_engine::{Buffer, DeviceMemory, HostMemory, Layout, Tensor};

use crate::data_type::DataType;

/// A CUDA stream, and the GPU that it belongs to.
#[pyclass(frozen, get_all, from_py_object, module = "horovod._roundel")]
#[derive(Clone, Copy)]
pub(crate) struct GpuStream {
    /// The GPU's ordinal.
    pub(crate) device: u32,
    /// The stream's `CUstream`. That of the default stream is 0.
    pub(crate) handle: usize,
}

#[pymethods]
impl GpuStream {
    #[new]
    fn new(device: u32, handle: usize) -> Self {
        Self { device, handle }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    ReadOnly,
    Writable,
}

/// A framework's contiguous tensor.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct TensorRef {
    /// Keeps the memory alive. If an engine thread drops it, Python frees it later, under the GIL.
    owner: Py<PyAny>,
    address: usize,
    layout: Layout,
    /// The stream on which a GPU tensor's data becomes ready. A tensor in host memory has none.
    stream: Option<GpuStream>,
    access: Access,
}

#[pymethods]
impl TensorRef {
    #[new]
    #[pyo3(signature = (owner, address, dtype, shape, stream = None))]
    fn py_new(
        owner: Py<PyAny>,
        address: usize,
        dtype: DataType,
        shape: Vec<usize>,
        stream: Option<GpuStream>,
    ) -> PyResult<Self> {
        Self::new(owner, address, Layout { dtype: dtype.into(), shape }, stream, Access::Writable)
    }
}

impl TensorRef {
    pub(crate) fn new(
        owner: Py<PyAny>,
        address: usize,
        layout: Layout,
        stream: Option<GpuStream>,
        access: Access,
    ) -> PyResult<Self> {
        if address == 0 && layout.bytes() > 0 {
            return Err(PyValueError::new_err("a tensor that has no memory of its own is not supported"));
        }
        Ok(Self { owner, address, layout, stream, access })
    }

    /// The engine's view of it, for an operation that leaves it as it is.
    pub(crate) fn for_reading(&self, py: Python<'_>) -> Tensor {
        let (address, owner) = (self.address, self.owner.clone_ref(py));
        let buffer = match self.stream {
            None => Buffer::Host(Box::new(FrameworkMemory {
                address,
                length: self.layout.bytes(),
                _owner: Some(owner),
            })),
            Some(GpuStream { device, handle }) => {
                Buffer::Device(DeviceMemory { address, device, stream: handle, owner: Box::new(owner) })
            }
        };
        Tensor { layout: self.layout.clone(), buffer }
    }

    /// The engine's view of it, for an operation that overwrites it.
    pub(crate) fn for_writing(&self, py: Python<'_>) -> PyResult<Tensor> {
        match self.access {
            Access::Writable => Ok(self.for_reading(py)),
            Access::ReadOnly => Err(PyBufferError::new_err(
                "The tensor is exported as read-only, or as a copy, so no call can write to it.",
            )),
        }
    }
}

struct FrameworkMemory {
    address: usize,
    length: usize,
    _owner: Option<Py<PyAny>>,
}

impl HostMemory for FrameworkMemory {
    fn bytes(&mut self) -> &mut [u8] {
        if self.length == 0 {
            return &mut [];
        }
        // SAFETY: the Python side passes the address of a contiguous tensor of this size, and the
        // owner keeps it alive. As with Horovod, a script must leave it alone while it is in flight.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.length) }
    }
}

/// Host memory for the length of one call, whose caller keeps it alive. `None` if the address is null.
pub(crate) fn held_by_caller(address: usize, length: usize) -> Option<impl HostMemory> {
    (address != 0).then_some(FrameworkMemory { address, length, _owner: None })
}

/// Has the frameworks that are loaded give their unused GPU memory back to the driver. If one cannot,
/// the allocation that needed the room says so.
pub(crate) fn free_framework_caches() {
    Python::try_attach(|py| {
        let loaded = |name| py.import("sys")?.getattr("modules")?.get_item(name);
        let _ = loaded("torch").and_then(|torch| torch.getattr("cuda")?.call_method0("empty_cache"));
        let _ = loaded("cupy")
            .and_then(|cupy| cupy.call_method0("get_default_memory_pool")?.call_method0("free_all_blocks"));
    });
}
