//! Memory that crosses between Python and the engine.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel_collectives::DataType;
use roundel_engine::{Buffer, DeviceMemory, HostMemory, Layout, Tensor};

/// The owner, the address, an index into `DATA_TYPES`, the shape, and for a GPU tensor its device
/// and stream.
pub(crate) type Described = (Py<PyAny>, usize, usize, Vec<usize>, Option<(u32, usize)>);

struct FrameworkMemory {
    address: usize,
    length: usize,
    _owner: Py<PyAny>,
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

/// The owner, the address and the length of some bytes.
pub(crate) type Span = (Py<PyAny>, usize, usize);

pub(crate) fn memory((owner, address, length): Span) -> impl HostMemory {
    FrameworkMemory { address, length, _owner: owner }
}

pub(crate) fn tensor((owner, address, dtype, shape, device): Described) -> PyResult<Tensor> {
    let dtype =
        *DataType::ALL.get(dtype).ok_or_else(|| PyValueError::new_err("this data type is not supported"))?;
    let layout = Layout { dtype, shape };
    if address == 0 && layout.bytes() > 0 {
        return Err(PyValueError::new_err("a tensor that has no memory of its own is not supported"));
    }
    let buffer = match device {
        None => Buffer::Host(Box::new(FrameworkMemory { address, length: layout.bytes(), _owner: owner })),
        Some((device, stream)) => {
            Buffer::Device(DeviceMemory { address, device, stream, owner: Box::new(owner) })
        }
    };
    Ok(Tensor { layout, buffer })
}

/// An allgather's result. The framework wraps this memory and keeps the object alive.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Gathered {
    #[pyo3(get)]
    rows: usize,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    length: usize,
    _memory: Vec<u8>,
}

impl From<roundel_engine::Gathered> for Gathered {
    fn from(roundel_engine::Gathered { rows, mut bytes }: roundel_engine::Gathered) -> Self {
        Self { rows, address: bytes.as_mut_ptr() as usize, length: bytes.len(), _memory: bytes }
    }
}
