//! A script's `State`, as the elastic protocol calls it.

use std::sync::Arc;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use roundel_checkpoint::{Holding, LastCommit};
use roundel_session::{AfterSync, Error, Replicas, Result, Version};

use super::replicas::PythonReplicas;
use crate::errors::{INTERRUPT_CHECK, call_back, session_exception};

/// What is known of a state's saved copy, and the lock that keeps a checkpoint from reading it as it changes.
#[pyclass(frozen, module = "horovod._roundel")]
pub(super) struct CommitRecord(pub(super) Arc<LastCommit>);

#[pymethods]
impl CommitRecord {
    #[new]
    fn new() -> Self {
        Self(Arc::new(LastCommit::new(INTERRUPT_CHECK)))
    }

    /// Calls `change`, which replaces only a part of the saved copy. That is not checkpointed before the next commit.
    fn tear(&self, py: Python<'_>, change: Py<PyAny>) -> PyResult<()> {
        py.detach(|| self.0.tear(|| call(&change))).map_err(|error| session_exception(py, error))
    }

    /// A copy of a state gets a record of its own.
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (py.get_type::<Self>(), PyTuple::empty(py))
    }
}

/// Calls a function of the script's that takes no arguments.
pub(super) fn call(function: &Py<PyAny>) -> Result<()> {
    call_script(|py| function.call0(py).map(drop))
}

/// What signal handlers raise, `KeyboardInterrupt` and `SystemExit`, is no `Exception`.
fn call_script(call: impl FnOnce(Python<'_>) -> PyResult<()>) -> Result<()> {
    let outcome = call_back(|py| match call(py) {
        Err(error) if !error.is_instance_of::<PyException>(py) => {
            Ok(Err(Error::CallbackInterrupted(Arc::new(error))))
        }
        outcome => outcome.map(Ok),
    });
    outcome.map_err(Error::Callback)?
}

/// A `horovod.common.elastic.State`.
pub(super) struct PythonState {
    object: Py<PyAny>,
    last_commit: Arc<LastCommit>,
}

impl PythonState {
    pub(super) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let record =
            object.getattr(pyo3::intern!(object.py(), "_commit_record"))?.cast_into::<CommitRecord>()?;
        Ok(Self { object: object.clone().unbind(), last_commit: record.get().0.clone() })
    }

    fn call(&self, method: &str) -> Result<()> {
        call_script(|py| self.object.call_method0(py, method).map(drop))
    }
}

impl roundel_session::State for PythonState {
    fn last_commit(&self) -> &Arc<LastCommit> {
        &self.last_commit
    }

    fn share_local_work(&self) -> Result<()> {
        self.call("_share_local_work")
    }

    fn save(&self) -> Result<()> {
        self.call("save")
    }

    fn restore(&self) -> Result<()> {
        self.call("restore")
    }

    fn reset(&self) -> Result<()> {
        self.call("on_reset")
    }

    fn sync(&self, after: AfterSync) -> Result<()> {
        self.call(match after {
            AfterSync::Commit => "_sync_before_commit",
            AfterSync::Train => "sync",
        })
    }

    fn holding(&self) -> Result<Holding> {
        let is_sharded = call_back(|py| self.object.bind(py).call_method0("_is_sharded")?.is_truthy());
        Ok(if is_sharded.map_err(Error::Callback)? { Holding::Sharded } else { Holding::Whole })
    }

    /// Only the frameworks' states have the method, since the rest cannot tell weights from other values.
    fn replicas(&self, version: Version) -> Result<Option<Box<dyn Replicas>>> {
        let replicas = call_back(|py| match self.object.bind(py).getattr_opt("_replicas")? {
            Some(method) => Ok(method.call1((version == Version::Committed,))?.extract()?),
            None => Ok(None),
        });
        Ok(replicas.map_err(Error::Callback)?.map(|object| Box::new(PythonReplicas(object)) as _))
    }
}
