//! The collectives of one membership.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use roundel_collectives::{DataType, Rank, ReduceOp};
use roundel_engine::{
    Buffer, Deadlock, DeadlockHandler, Handle, HostMemory, Layout, Operation, Outcome, Output, Request,
    SetId, SmallAllreduce, Tensor,
};
use roundel_gpu::Stream;

use crate::errors::exception;
use crate::operation::{self, How};
use crate::tensor::{self, Described, Gathered, tensor};

/// Later work on `stream`, or on the stream that the tensors came from, sees the result.
fn result(
    py: Python<'_>,
    outcome: roundel_engine::Result<Outcome>,
    stream: Option<usize>,
) -> PyResult<Py<PyAny>> {
    let Outcome { tensors, output, pending } = outcome.map_err(|error| exception(py, error))?;
    if let (Some(pending), Some(Tensor { buffer: Buffer::Device(memory), .. })) = (pending, tensors.first()) {
        pending
            .precede(Stream(stream.unwrap_or(memory.stream)))
            .map_err(|error| exception(py, error.into()))?;
    }
    match output {
        Output::Rows(all) => {
            all.into_iter().map(|rows| (rows.start, rows.end)).collect::<Vec<_>>().into_py_any(py)
        }
        Output::None => Ok(py.None()),
        Output::Gathered(all) => all.into_iter().map(Gathered::from).collect::<Vec<_>>().into_py_any(py),
        Output::Joined(Rank(number)) | Output::ProcessSet(SetId(number)) => number.into_py_any(py),
    }
}

/// A request's name, and the id of its process set.
type Label = (Option<String>, usize);

/// Runs collectives among the ranks of one membership.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Engine(pub(crate) Arc<roundel_session::Session>);

impl Engine {
    /// With `wait`, returns the operation's result. Without, a `Pending`.
    fn perform(
        &self,
        py: Python<'_>,
        operation: Operation,
        tensors: Vec<Described>,
        (name, set): Label,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        let request = Request {
            set: SetId(set),
            name,
            operation,
            tensors: tensors.into_iter().map(tensor).collect::<PyResult<_>>()?,
        };
        if wait {
            return result(py, py.detach(|| self.0.run(request)), None);
        }
        let handle = self.0.submit(request).map_err(|error| exception(py, error))?;
        Pending { session: self.0.clone(), handle }.into_py_any(py)
    }
}

#[pymethods]
impl Engine {
    fn allreduce(
        &self,
        py: Python<'_>,
        tensors: Vec<Described>,
        label: Label,
        how: How,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        self.perform(
            py,
            operation::allreduce(how).map_err(|error| exception(py, error))?,
            tensors,
            label,
            wait,
        )
    }

    /// A small blocking allreduce, by the shortest way. If it returns false, nothing has happened.
    #[expect(clippy::too_many_arguments, reason = "a tuple would cost time")]
    fn try_small_allreduce(
        &self,
        py: Python<'_>,
        address: usize,
        dtype: usize,
        shape: &Bound<'_, PyTuple>,
        name: Option<&str>,
        op: i64,
        prescale: f64,
        postscale: f64,
    ) -> PyResult<bool> {
        if name.is_none() {
            crate::threads::identify_thread(py)?;
        }
        let mut extents = [0; 8];
        let (Some(extents), Ok(reduction), Some(&dtype)) = (
            extents.get_mut(..shape.len()),
            operation::reduction((op, prescale, postscale)),
            DataType::ALL.get(dtype),
        ) else {
            return Ok(false);
        };
        for (extent, item) in extents.iter_mut().zip(shape.iter_borrowed()) {
            *extent = item.extract()?;
        }
        let (shape, name) = (&*extents, name.map(|name| ["allreduce.", name].concat()));
        let Some(mut memory) =
            tensor::held_by_caller(address, shape.iter().product::<usize>() * dtype.size())
        else {
            return Ok(false);
        };
        let run = || {
            self.0.try_small_allreduce(SmallAllreduce {
                name: name.as_deref(),
                reduction,
                dtype,
                shape,
                data: memory.bytes(),
            })
        };
        py.detach(run).map_err(|error| exception(py, error))
    }

    fn reducescatter(
        &self,
        py: Python<'_>,
        tensors: Vec<Described>,
        label: Label,
        how: How,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        self.perform(
            py,
            operation::reducescatter(how).map_err(|error| exception(py, error))?,
            tensors,
            label,
            wait,
        )
    }

    fn allgather(
        &self,
        py: Python<'_>,
        tensors: Vec<Described>,
        label: Label,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        self.perform(py, Operation::Allgather, tensors, label, wait)
    }

    fn alltoall(
        &self,
        py: Python<'_>,
        tensors: Vec<Described>,
        label: Label,
        splits: Option<Vec<i64>>,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        let splits = splits.map(|splits| splits.into_iter().map(usize::try_from).collect()).transpose();
        let splits = splits.map_err(|_| PyValueError::new_err("splits must not be negative."))?;
        self.perform(py, Operation::Alltoall { splits }, tensors, label, wait)
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        tensors: Vec<Described>,
        label: Label,
        root: i64,
        wait: bool,
    ) -> PyResult<Py<PyAny>> {
        let root = root.try_into().map_err(|_| PyValueError::new_err(format!("invalid root rank {root}")))?;
        self.perform(py, Operation::Broadcast { root: Rank(root) }, tensors, label, wait)
    }

    fn barrier(&self, py: Python<'_>, set: usize) -> PyResult<Py<PyAny>> {
        self.perform(py, Operation::Barrier, Vec::new(), (None, set), true)
    }

    fn add_process_set(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Py<PyAny>> {
        let operation = Operation::AddProcessSet { ranks: ranks.into_iter().map(Rank).collect() };
        self.perform(py, operation, Vec::new(), (Some("add_process_set".into()), SetId::GLOBAL.0), true)
    }

    fn remove_process_set(&self, py: Python<'_>, set: usize) -> PyResult<Py<PyAny>> {
        let label = (Some("remove_process_set".into()), SetId::GLOBAL.0);
        self.perform(py, Operation::RemoveProcessSet(SetId(set)), Vec::new(), label, true)
    }

    fn join(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.perform(py, Operation::Join, Vec::new(), (None, SetId::GLOBAL.0), true)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(|error| exception(py, error))
    }

    /// A waiting caller runs `resolve(set, name)` for each deadlock with a collective of one of `names`.
    fn on_deadlock(&self, names: Vec<String>, resolve: Py<PyAny>) {
        let resolve = move |Deadlock { set, name }: &Deadlock| {
            Python::attach(|py| {
                resolve.call1(py, (set.0, &**name)).map_err(|error| error.restore(py)).is_ok()
            })
        };
        let names = names.into_iter().map(Arc::from).collect();
        self.0.on_deadlock(DeadlockHandler { names, resolve: Arc::new(resolve) });
    }

    /// A collective: the largest that any member of `set` has of each number.
    #[pyo3(signature = (name, numbers, set = 0))]
    fn allreduce_max(
        &self,
        py: Python<'_>,
        name: String,
        numbers: Vec<i64>,
        set: usize,
    ) -> PyResult<Vec<i64>> {
        let layout = Layout { dtype: DataType::Int64, shape: vec![numbers.len()] };
        let bytes: Vec<_> = numbers.into_iter().flat_map(i64::to_ne_bytes).collect();
        let tensors = vec![Tensor { layout, buffer: Buffer::Host(Box::new(bytes)) }];
        let operation = Operation::Allreduce(ReduceOp::Max.into());
        let request = Request { set: SetId(set), name: Some(name), operation, tensors };
        let mut outcome = py.detach(|| self.0.run(request)).map_err(|error| exception(py, error))?;
        Ok(outcome.tensors[0].host_bytes().as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect())
    }

    fn is_admitted(&self) -> bool {
        self.0.is_admitted()
    }
}

/// An operation that runs in the background.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Pending {
    session: Arc<roundel_session::Session>,
    handle: Handle,
}

#[pymethods]
impl Pending {
    fn is_done(&self) -> bool {
        self.handle.is_done()
    }

    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        self.session.poll(&self.handle).map_err(|error| exception(py, error))
    }

    #[pyo3(signature = (stream = None))]
    fn wait(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<Py<PyAny>> {
        result(py, py.detach(|| self.session.wait(&self.handle)), stream)
    }
}
