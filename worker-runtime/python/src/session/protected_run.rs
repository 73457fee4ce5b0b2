//! The protocol behind one call of a protected trainer's `train` or `fit`.

use std::time::Duration;

use pyo3::prelude::*;
use roundel_checkpoint::{LastSave, Progress};
use roundel_session as session;

use super::elastic_loop::checkpointing;
use super::runtime::Runtime;
use super::state::PythonState;
use crate::errors::session_exception;

/// What all ranks do between two steps.
#[pyclass(frozen, eq, module = "horovod._roundel", rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Next {
    Train,
    Snapshot,
    Stop,
}

/// See `roundel_session::ProtectedRun`. Times are in milliseconds.
#[pyclass(frozen, module = "horovod._roundel")]
pub(super) struct ProtectedRun {
    inner: session::ProtectedRun,
    runtime: std::sync::Arc<session::Runtime>,
}

fn detached<T: Send>(py: Python<'_>, call: impl FnOnce() -> session::Result<T> + Send) -> PyResult<T> {
    py.detach(call).map_err(|error| session_exception(py, error))
}

#[pymethods]
impl ProtectedRun {
    #[new]
    fn new(runtime: &Runtime, state: &Bound<'_, PyAny>, serializer: Py<PyAny>) -> PyResult<Self> {
        let (py, runtime) = (state.py(), runtime.get());
        let state = Box::new(PythonState::new(state)?);
        let checkpointing = checkpointing(py, &runtime, serializer)?;
        let inner = detached(py, || session::ProtectedRun::new(runtime.clone(), state, checkpointing))?;
        Ok(Self { inner, runtime })
    }

    #[staticmethod]
    fn refuse(py: Python<'_>, runtime: &Runtime, obstacle: String) -> PyResult<()> {
        let runtime = runtime.get();
        detached(py, || session::ProtectedRun::refuse(&runtime, obstacle))
    }

    /// Gives the training time of a checkpoint that it has imported.
    fn resume(&self, py: Python<'_>, held_step: Option<u64>) -> PyResult<Option<u128>> {
        Ok(detached(py, || self.inner.resume(held_step))?.map(|progress| progress.training_time.as_millis()))
    }

    fn announce(&self, sizes: Vec<u32>) {
        self.inner.announce(sizes);
    }

    fn report_snapshot(&self) {
        self.inner.report_snapshot();
    }

    fn start(&self, py: Python<'_>, step: u64, training_time: u64, reached_step: u64) -> PyResult<()> {
        let progress = Progress { step, training_time: Duration::from_millis(training_time) };
        detached(py, || self.inner.start(progress, reached_step))
    }

    #[getter]
    fn training_time(&self) -> u128 {
        self.runtime.progress().training_time.as_millis()
    }

    fn agree(&self, py: Python<'_>, wants_snapshot: bool) -> PyResult<Next> {
        let wanted = if wants_snapshot { session::Next::Snapshot } else { session::Next::Train };
        Ok(match detached(py, || self.inner.agree(wanted))? {
            session::Next::Train => Next::Train,
            session::Next::Snapshot => Next::Snapshot,
            session::Next::Stop => Next::Stop,
        })
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.inner.commit())
    }

    fn is_stop_requested(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.is_stop_requested())
    }

    #[pyo3(signature = (*, until_stored))]
    fn save(&self, py: Python<'_>, until_stored: bool) -> PyResult<()> {
        detached(py, || self.inner.save(if until_stored { LastSave::UntilStored } else { LastSave::TryOnce }))
    }

    fn end(&self) {
        self.inner.end();
    }

    fn report_lost_peer(&self) {
        self.inner.report_lost_peer();
    }
}
