//! A collective that runs in the background.

use std::sync::Arc;

use pyo3::prelude::*;
use roundel_engine::Handle;
use roundel_session::Session;

use crate::errors::exception;
use crate::outcome::Outcome;
use crate::tensor::GpuStream;

/// A submitted collective. Dropping this does not cancel it.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Work {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle,
}

#[pymethods]
impl Work {
    /// Whether `wait` would return at once.
    fn is_done(&self) -> bool {
        self.handle.is_done()
    }

    /// `is_done` for a caller that polls in a loop. Such a caller waits too, so it resolves deadlocks.
    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        self.session.poll(&self.handle).map_err(|error| exception(py, error))
    }

    /// Later work on `stream`, or else on the stream of the inputs, sees the result.
    #[pyo3(signature = (stream = None))]
    fn wait(&self, py: Python<'_>, stream: Option<GpuStream>) -> PyResult<Outcome> {
        Outcome::new(py, py.detach(|| self.session.wait(&self.handle)), stream)
    }
}
