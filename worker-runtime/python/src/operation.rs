//! What Python can ask the engine to do with tensors.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel_collectives::Rank;
use roundel_engine::{Request, SetId};

use crate::allocator::PythonAllocator;
use crate::errors::exception;
use crate::reduce::ReduceSpec;
use crate::tensor::TensorRef;
use crate::threads::identify_thread;

/// A collective and its parameters, without its tensors.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Operation {
    kind: roundel_engine::Operation,
    /// Makes the outputs of an allgather or an alltoall. Without it, the engine holds them.
    allocate: Option<Py<PyAny>>,
}

#[pymethods]
impl Operation {
    #[staticmethod]
    fn allreduce(spec: &ReduceSpec) -> Self {
        Self { kind: spec.allreduce(), allocate: None }
    }

    #[staticmethod]
    fn reducescatter(py: Python<'_>, spec: &ReduceSpec) -> PyResult<Self> {
        Ok(Self { kind: spec.reducescatter().map_err(|error| exception(py, error))?, allocate: None })
    }

    #[staticmethod]
    fn broadcast(root_rank: i64) -> PyResult<Self> {
        let root = root_rank
            .try_into()
            .map_err(|_| PyValueError::new_err(format!("invalid root rank {root_rank}")))?;
        Ok(Self { kind: roundel_engine::Operation::Broadcast { root: Rank(root) }, allocate: None })
    }

    #[staticmethod]
    #[pyo3(signature = (allocate = None))]
    fn allgather(allocate: Option<Py<PyAny>>) -> Self {
        Self { kind: roundel_engine::Operation::Allgather, allocate }
    }

    #[staticmethod]
    #[pyo3(signature = (splits, allocate = None))]
    fn alltoall(splits: Option<Vec<i64>>, allocate: Option<Py<PyAny>>) -> PyResult<Self> {
        let splits = splits.map(|splits| splits.into_iter().map(usize::try_from).collect()).transpose();
        let splits = splits.map_err(|_| PyValueError::new_err("splits must not be negative."))?;
        Ok(Self { kind: roundel_engine::Operation::Alltoall { splits }, allocate })
    }
}

impl Operation {
    /// The request to run this on `tensors`. Call it on the thread that submits the request.
    pub(crate) fn request(
        &self,
        py: Python<'_>,
        tensors: &[Bound<'_, TensorRef>],
        name: Option<String>,
        set: SetId,
    ) -> PyResult<Request> {
        use roundel_engine::Operation::{Allgather, Alltoall};

        if name.is_none() {
            identify_thread(py)?;
        }
        let only_reads = matches!(self.kind, Allgather | Alltoall { .. });
        let tensors = tensors
            .iter()
            .map(
                |tensor| {
                    if only_reads { Ok(tensor.get().for_reading(py)) } else { tensor.get().for_writing(py) }
                },
            )
            .collect::<PyResult<_>>()?;
        let request = Request { set, name, operation: self.kind.clone(), tensors, allocator: None };
        let Some(allocate) = &self.allocate else { return Ok(request) };
        let allocator = PythonAllocator::new(allocate.clone_ref(py), &request.tensors);
        Ok(Request { allocator: Some(Arc::new(allocator)), ..request })
    }
}
