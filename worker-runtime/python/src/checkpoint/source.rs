//! Python's tensors, as the source of a file.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use roundel_checkpoint::{Dtype, Error, Region, Result, Tensor, TensorSource};

use crate::errors::call_back;

/// A `horovod.common._serialization.Region`.
pub(super) type PythonRegion = (Vec<u64>, Vec<u64>);

pub(super) fn region((start, shape): PythonRegion) -> Region {
    Region { start, shape }
}

/// A `horovod.common._serialization.PackedTensor`.
#[derive(FromPyObject)]
pub(super) struct PackedTensor {
    dtype: String,
    shape: Vec<u64>,
    shard: Option<PythonRegion>,
    fetch: Py<PyAny>,
}

/// What a tensor's `fetch` returns.
#[derive(FromPyObject)]
enum Fetched {
    Bytes(PyBackedBytes),
    /// A `horovod.common._serialization.HostBytes`.
    Memory {
        #[pyo3(attribute("owner"))]
        _owner: Py<PyAny>,
        address: usize,
        length: usize,
    },
}

impl Fetched {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Memory { length: 0, .. } => &[],
            // SAFETY: the codec gives the address of this many contiguous bytes, which `_owner` keeps
            // alive. They belong to a commit, which nothing changes while it is exported.
            Self::Memory { address, length, .. } => unsafe {
                std::slice::from_raw_parts(*address as *const u8, *length)
            },
        }
    }
}

#[derive(Default)]
pub(super) struct PythonTensors {
    fetches: Vec<Py<PyAny>>,
    fetched: Option<Fetched>,
}

impl PythonTensors {
    pub(super) fn new(named: Vec<(String, PackedTensor)>) -> PyResult<(Vec<Tensor>, Self)> {
        let (mut tensors, mut source) = (Vec::new(), Self::default());
        for (name, PackedTensor { dtype, shape, shard, fetch }) in named {
            let dtype =
                Dtype::parse(&dtype).ok_or_else(|| PyValueError::new_err(format!("{dtype} is no type")))?;
            tensors.push(Tensor { name, dtype, shape, shard: shard.map(region) });
            source.fetches.push(fetch);
        }
        Ok((tensors, source))
    }
}

impl TensorSource for PythonTensors {
    fn bytes(&mut self, index: usize) -> Result<&[u8]> {
        let fetched = call_back(|py| {
            // The last tensor may be a copy from a GPU, and is freed before the next is made.
            self.fetched = None;
            self.fetches[index].bind(py).call0()?.extract()
        });
        Ok(self.fetched.insert(fetched.map_err(Error::Callback)?).bytes())
    }
}
