//! Memory that crosses between Python and the engine.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel_collectives::DataType;
use roundel_engine::{Buffer, DeviceMemory, HostMemory, Layout, Tensor};
use roundel_gpu::Stream;

/// The owner, the address, an index into `DATA_TYPES`, the shape, and for a GPU tensor its device
/// and stream.
pub(crate) type Described = (Py<PyAny>, usize, usize, Vec<usize>, Option<(u32, usize)>);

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

/// For the length of one call, whose caller keeps the tensor alive.
pub(crate) fn held_by_caller(address: usize, length: usize) -> Option<impl HostMemory> {
    (address != 0).then_some(FrameworkMemory { address, length, _owner: None })
}

/// The owner, the address and the length of some bytes.
pub(crate) type Span = (Py<PyAny>, usize, usize);

pub(crate) fn memory((owner, address, length): Span) -> impl HostMemory {
    FrameworkMemory { address, length, _owner: Some(owner) }
}

pub(crate) fn tensor((owner, address, dtype, shape, device): Described) -> PyResult<Tensor> {
    let dtype =
        *DataType::ALL.get(dtype).ok_or_else(|| PyValueError::new_err("this data type is not supported"))?;
    let layout = Layout { dtype, shape };
    if address == 0 && layout.bytes() > 0 {
        return Err(PyValueError::new_err("a tensor that has no memory of its own is not supported"));
    }
    let buffer = match device {
        None => {
            Buffer::Host(Box::new(FrameworkMemory { address, length: layout.bytes(), _owner: Some(owner) }))
        }
        Some((device, stream)) => {
            Buffer::Device(DeviceMemory { address, device, stream, owner: Box::new(owner) })
        }
    };
    Ok(Tensor { layout, buffer })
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

/// The result of an allgather or an alltoall. In host memory, the framework wraps it and keeps this
/// object alive. On a GPU, the framework has it moved into memory of its own.
#[pyclass(module = "horovod._roundel")]
pub(crate) struct Gathered {
    /// How many came from each rank.
    #[pyo3(get)]
    rows: Vec<usize>,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    length: usize,
    memory: Vec<u8>,
    on_device: Option<roundel_gpu::Buffer>,
}

#[pymethods]
impl Gathered {
    /// With `wait`, this returns only when the target holds the result.
    fn move_to(&mut self, py: Python<'_>, target: Described, wait: bool) -> PyResult<()> {
        let Tensor { layout, buffer } = tensor(target)?;
        match (buffer, self.on_device.take()) {
            (Buffer::Host(mut host), None) if layout.bytes() == self.length => {
                host.bytes().copy_from_slice(&self.memory)
            }
            (Buffer::Device(memory), Some(result)) if layout.bytes() == result.bytes => {
                let copy = || {
                    let moved = result.move_to(memory.address as u64, Stream(memory.stream))?;
                    if wait { moved.wait() } else { Ok(()) }
                };
                py.detach(copy).map_err(|error| crate::errors::exception(py, error.into()))?;
            }
            _ => {
                return Err(PyValueError::new_err(
                    "the result needs a tensor of the input's type and device",
                ));
            }
        }
        Ok(())
    }
}

impl From<roundel_engine::Gathered> for Gathered {
    fn from(roundel_engine::Gathered { rows, mut bytes, on_device }: roundel_engine::Gathered) -> Self {
        Self { rows, address: bytes.as_mut_ptr() as usize, length: bytes.len(), memory: bytes, on_device }
    }
}
