//! What a finished collective gives back to Python.

use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use roundel_engine::{Buffer, Layout, Output, Tensor};
use roundel_gpu::Stream;

use crate::errors::exception;
use crate::tensor::{GpuStream, TensorRef};

/// What a collective made, besides changing its tensors. Each list has one entry for each tensor, or none.
#[pyclass(frozen, module = "horovod._roundel")]
#[derive(Default)]
pub(crate) struct Outcome {
    /// The results of an allgather or an alltoall.
    gathered: Vec<Py<Gathered>>,
    /// The rows in which a reducescatter has left this rank's result.
    reduced_rows: Vec<Range<usize>>,
}

#[pymethods]
impl Outcome {
    #[getter]
    fn gathered(&self) -> &[Py<Gathered>] {
        &self.gathered
    }

    #[getter]
    fn reduced_rows<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let slice = py.get_type::<PySlice>();
        self.reduced_rows.iter().map(|rows| slice.call1((rows.start, rows.end))).collect()
    }
}

impl Outcome {
    /// If the GPU is still at work, this also makes `stream`, or else that of the inputs, wait for it.
    pub(crate) fn new(
        py: Python<'_>,
        result: roundel_engine::Result<roundel_engine::Outcome>,
        stream: Option<GpuStream>,
    ) -> PyResult<Self> {
        let roundel_engine::Outcome { tensors, output, pending } =
            result.map_err(|error| exception(py, error))?;
        if let Some(pending) = pending
            && let Some(Tensor { buffer: Buffer::Device(memory), .. }) = tensors.first()
        {
            let stream = Stream(stream.map_or(memory.stream, |stream| stream.handle));
            pending.precede(stream).map_err(|error| exception(py, error.into()))?;
        }
        Ok(match output {
            Output::Gathered(results) => {
                let gathered = results.into_iter().zip(&tensors);
                let gathered =
                    gathered.map(|(result, input)| Py::new(py, Gathered::new(result, &input.layout)));
                Self { gathered: gathered.collect::<PyResult<_>>()?, ..Self::default() }
            }
            Output::Rows(reduced_rows) => Self { reduced_rows, ..Self::default() },
            Output::None | Output::Joined(_) | Output::ProcessSet(_) => Self::default(),
        })
    }
}

/// One result of an allgather or an alltoall.
#[pyclass(module = "horovod._roundel")]
pub(crate) struct Gathered {
    layout: Layout,
    result: roundel_engine::Gathered,
}

impl Gathered {
    fn new(result: roundel_engine::Gathered, input: &Layout) -> Self {
        let shape =
            [result.rows.iter().sum()].into_iter().chain(input.shape.iter().skip(1).copied()).collect();
        Self { layout: Layout { dtype: input.dtype, shape }, result }
    }
}

#[pymethods]
impl Gathered {
    /// How many rows came from each rank.
    #[getter]
    fn rows(&self) -> &[usize] {
        &self.result.rows
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Copies a result that the engine holds into `target`, and returns when it is there.
    fn move_to(&mut self, py: Python<'_>, target: &TensorRef) -> PyResult<()> {
        let Tensor { layout, buffer } = target.for_writing(py)?;
        match (buffer, self.result.on_device.take()) {
            (Buffer::Host(mut host), None) if layout.bytes() == self.result.bytes.len() => {
                host.bytes().copy_from_slice(&self.result.bytes);
                Ok(())
            }
            (Buffer::Device(memory), Some(result)) if layout.bytes() == result.bytes => py
                .detach(|| result.move_to(memory.address as u64, Stream(memory.stream))?.wait())
                .map_err(|error| exception(py, error.into())),
            _ => Err(PyValueError::new_err("the result needs a tensor of the input's type and device")),
        }
    }
}
