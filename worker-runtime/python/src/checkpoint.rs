//! The checkpoint store. Every call runs without the GIL.

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use roundel_checkpoint::{Error, Header};
use roundel_engine::HostMemory;

use crate::tensor::{Span, memory};

/// The step, the milliseconds of training and the ranks.
type Facts = (u64, u64, u64);

fn detached<T: Send>(py: Python<'_>, call: impl Send + FnOnce() -> Result<T, Error>) -> PyResult<T> {
    py.detach(call).map_err(|error| match error {
        Error::Unavailable(_) => PyOSError::new_err(error.to_string()),
        Error::Damaged(_) => PyValueError::new_err(error.to_string()),
        Error::Newer(_) => PyRuntimeError::new_err(format!("Cannot read a checkpoint: {error}.")),
    })
}

#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Store(roundel_checkpoint::Store);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, location: &str) -> PyResult<Self> {
        detached(py, || roundel_checkpoint::Store::open(location)).map(Self)
    }

    fn check_access(&self, py: Python<'_>, run: &str) -> PyResult<()> {
        detached(py, || self.0.check_access(run))
    }

    fn read_lease(&self, py: Python<'_>, run: &str) -> PyResult<Option<String>> {
        detached(py, || self.0.read_lease(run))
    }

    fn write_lease(&self, py: Python<'_>, run: &str, text: Option<String>) -> PyResult<()> {
        detached(py, || self.0.write_lease(run, text))
    }

    fn runs(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.runs())
    }

    /// Each checkpoint's step and time, the furthest first.
    fn steps(&self, py: Python<'_>, run: &str) -> PyResult<Vec<(u64, i64)>> {
        Ok(detached(py, || self.0.list(run))?.iter().map(|entry| (entry.step, entry.written)).collect())
    }

    /// `parts` is asked for one span at a time, so a GPU's tensors never all lie in host memory.
    fn write(&self, run: &str, facts: Facts, lengths: Vec<u64>, parts: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, (step, training_milliseconds, ranks)) = (parts.py(), facts);
        let header = Header { step, training_milliseconds, ranks, parts: lengths };
        let mut writer = detached(py, || self.0.write(run, &header))?;
        let outcome = parts.try_iter()?.try_for_each(|part| {
            let mut part = memory(part?.extract::<Span>()?);
            detached(py, || writer.write(part.bytes()))
        });
        // With a part missing, this calls the upload off.
        outcome.and(detached(py, || writer.finish()))
    }

    /// `allocate` gives the span for a part of a given length.
    fn read(&self, run: &str, step: u64, allocate: &Bound<'_, PyAny>) -> PyResult<Facts> {
        let py = allocate.py();
        let mut reader = detached(py, || self.0.read(run, step))?;
        let Header { step, training_milliseconds, ranks, parts } = reader.header.clone();
        for length in parts {
            let mut part = memory(allocate.call1((length,))?.extract::<Span>()?);
            detached(py, || reader.read(part.bytes()))?;
        }
        detached(py, || reader.finish())?;
        Ok((step, training_milliseconds, ranks))
    }

    fn prune(&self, py: Python<'_>, run: &str, step: u64, keep: usize) -> PyResult<()> {
        detached(py, || self.0.prune(run, step, keep))
    }
}
