//! What the launcher has told this process, and what only Python can lend a bootstrap: a communicator
//! of mpi4py, or the store of torchrun.

use std::time::Duration;

use pyo3::prelude::*;
use roundel_config::Environment;
use roundel_session::launcher::{self, Communicator, Group, KeyValueStore, mpi};
use roundel_session::{Error, Result};

use crate::errors::{call_back, session_exception, variable_exception};

fn call<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    call_back(call).map_err(Error::Callback)
}

/// The `comm` of `init`.
#[derive(FromPyObject)]
pub(crate) enum Comm {
    /// A `horovod.runner._bootstrap.Communicator`.
    Communicator {
        rank: usize,
        world_ranks: Vec<usize>,
        multithreaded: bool,
        broadcast: Py<PyAny>,
    },
    Ranks(Vec<i64>),
}

impl From<Comm> for Group {
    fn from(comm: Comm) -> Self {
        match comm {
            Comm::Ranks(ranks) => Self::Ranks(ranks),
            Comm::Communicator { rank, world_ranks, multithreaded, broadcast } => {
                let broadcast =
                    Box::new(move |message| call(|py| broadcast.bind(py).call1((message,))?.extract()));
                Self::Communicator(Communicator { rank, world_ranks, multithreaded, broadcast })
            }
        }
    }
}

/// A `horovod.runner._bootstrap.TorchStore`.
struct PythonStore(Py<PyAny>);

impl KeyValueStore for PythonStore {
    fn set(&self, key: &str, value: &str) -> Result<()> {
        call(|py| self.0.call_method1(py, "set", (key, value)).map(drop))
    }

    fn get(&self, key: &str) -> Result<Option<String>> {
        call(|py| self.0.bind(py).call_method1("get", (key,))?.extract())
    }
}

pub(crate) fn open_store(
    open: &Py<PyAny>,
    host: &str,
    port: u16,
    timeout: Duration,
) -> Result<Box<dyn KeyValueStore>> {
    Ok(Box::new(PythonStore(call(|py| open.call1(py, (host, port, timeout)))?)))
}

/// What the launcher's variables say now.
#[pyclass(frozen, module = "horovod._roundel")]
struct Launch(launcher::Launch);

#[pymethods]
impl Launch {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        launcher::Launch::detect(&Environment::of_process())
            .map(Self)
            .map_err(|error| session_exception(py, error))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size
    }

    #[getter]
    fn is_mpirun(&self) -> bool {
        self.0.mpi_abi().is_some()
    }

    fn has_mpi_library(&self, py: Python<'_>) -> bool {
        py.detach(|| mpi::is_installed(&self.0))
    }
}

#[pyfunction]
fn mpi_is_multithreaded() -> Option<bool> {
    mpi::is_multithreaded()
}

#[pyfunction]
fn mpi_finish(py: Python<'_>) -> PyResult<()> {
    py.detach(mpi::finish).map_err(|error| session_exception(py, error))
}

/// The switch in the variable `name`, or `default` if that is not set.
#[pyfunction]
#[pyo3(signature = (name, default = false))]
fn flag(py: Python<'_>, name: &str, default: bool) -> PyResult<bool> {
    // Commits ask, so this copies one variable and not all.
    let environment: Environment = std::env::var_os(name).map(|value| (name, value)).into_iter().collect();
    Ok(environment.flag(name).map_err(|error| variable_exception(py, error))?.unwrap_or(default))
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Launch>()?;
    module.add_function(wrap_pyfunction!(mpi_is_multithreaded, module)?)?;
    module.add_function(wrap_pyfunction!(mpi_finish, module)?)?;
    module.add_function(wrap_pyfunction!(flag, module)?)
}
