//! The protocol behind one call of a function that `hvd.elastic.run` has wrapped.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use roundel_checkpoint::LastSave;
use roundel_session::{Checkpointing, Error, Recovery};

use super::runtime::Runtime;
use super::state::PythonState;
use crate::checkpoint::PythonSerializer;
use crate::errors::{interruption, session_exception, settings_exception};

/// What the caller of `advance` must do.
#[pyclass(frozen, eq, module = "horovod._roundel", rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Train,
    Return,
    Exit,
}

/// There is none unless the job asks for checkpoints.
pub(super) fn checkpointing(
    py: Python<'_>,
    runtime: &roundel_session::Runtime,
    serializer: Py<PyAny>,
) -> PyResult<Option<Checkpointing>> {
    let settings = runtime.checkpoint_settings().map_err(|error| settings_exception(py, error))?;
    Ok(settings
        .map(|settings| Checkpointing { settings, serializer: Box::new(PythonSerializer(serializer)) }))
}

/// A context manager, whose exit saves the last checkpoint.
#[pyclass(module = "horovod._roundel")]
pub(super) struct ElasticLoop {
    inner: roundel_session::ElasticLoop,
    /// A child that the training function has forked may come back here, and must leave its parent's job alone.
    process: u32,
}

impl ElasticLoop {
    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

#[pymethods]
impl ElasticLoop {
    #[new]
    fn new(runtime: &Runtime, state: &Bound<'_, PyAny>, serializer: Py<PyAny>) -> PyResult<Self> {
        let (py, runtime) = (state.py(), runtime.get());
        let state = Box::new(PythonState::new(state)?);
        let checkpointing = checkpointing(py, &runtime, serializer)?;
        let inner = py.detach(|| roundel_session::ElasticLoop::new(runtime, state, checkpointing));
        Ok(Self { inner: inner.map_err(|error| session_exception(py, error))?, process: std::process::id() })
    }

    fn advance(&mut self, py: Python<'_>) -> PyResult<Action> {
        let action = if self.is_forked() { Err(Error::Forked) } else { py.detach(|| self.inner.advance()) };
        Ok(match action.map_err(|error| session_exception(py, error))? {
            roundel_session::Action::Train => Action::Train,
            roundel_session::Action::Return => Action::Return,
            roundel_session::Action::Exit => Action::Exit,
        })
    }

    fn recover(&mut self, error: &Bound<'_, PyAny>) -> PyResult<bool> {
        if self.is_forked() {
            return Ok(false);
        }
        let (py, interruption) = (error.py(), interruption(error)?);
        let recovery = py.detach(|| self.inner.recover(interruption));
        Ok(recovery.map_err(|error| session_exception(py, error))? == Recovery::Continue)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        _type: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if self.is_forked() {
            return Ok(());
        }
        let py = error.py();
        let last_save = if error.is_instance_of::<PyKeyboardInterrupt>() {
            LastSave::TryOnce
        } else {
            LastSave::UntilStored
        };
        py.detach(|| self.inner.close(last_save)).map_err(|error| session_exception(py, error))
    }
}
