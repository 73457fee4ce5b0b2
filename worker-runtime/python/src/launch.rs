//! What `init` needs when another launcher started the process: a meeting, and perhaps MPI.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::{PyConnectionError, PyValueError};
use pyo3::prelude::*;
use roundel_engine::Error;
use roundel_mpi::{Abi, Mpi};
use roundel_rendezvous::bootstrap::{self, BootstrapAddress, Participant};

use crate::errors::{exception, interrupted};

/// A rank, the size, and whether all are on one machine.
type Who = (usize, usize, bool);
/// Hosts, ports and a secret.
type Where = (Vec<String>, Vec<u16>, String);

fn participant((rank, size, one_machine): Who) -> Participant {
    Participant { rank, size, one_machine, interrupted: Some(interrupted) }
}

fn failure(py: Python<'_>, error: io::Error) -> PyErr {
    match error.kind() {
        io::ErrorKind::NotConnected => PyConnectionError::new_err(error.to_string()),
        io::ErrorKind::InvalidInput => PyValueError::new_err(format!("HOROVOD_GLOO_IFACE: {error}.")),
        _ => exception(py, Error::from(error)),
    }
}

/// What a meeting gave this rank. One `Session` takes it.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct Bootstrapped(pub(crate) Mutex<Option<bootstrap::Bootstrapped>>);

fn place(py: Python<'_>, outcome: io::Result<bootstrap::Bootstrapped>) -> PyResult<Bootstrapped> {
    outcome.map(|place| Bootstrapped(Mutex::new(Some(place)))).map_err(|error| failure(py, error))
}

/// Rank 0's part. `invite` is given what the other ranks need.
#[pyfunction]
fn hold_meeting(
    py: Python<'_>,
    who: Who,
    door: (Vec<u16>, String),
    invite: Bound<'_, PyAny>,
    seconds: u32,
) -> PyResult<Bootstrapped> {
    let bootstrap = bootstrap::BootstrapServer::open(participant(who), &door.0, door.1)
        .map_err(|error| failure(py, error))?;
    invite.call1((bootstrap.address.hosts.clone(), bootstrap.address.ports.clone()))?;
    place(py, py.detach(|| bootstrap.run(Duration::from_secs(seconds.into()))))
}

/// The others' part. It raises `ConnectionError` if rank 0 is not there.
#[pyfunction]
fn attend_meeting(py: Python<'_>, who: Who, address: Where) -> PyResult<Bootstrapped> {
    let (hosts, ports, secret) = address;
    place(py, py.detach(|| bootstrap::connect(participant(who), &BootstrapAddress { hosts, ports, secret })))
}

fn abi(open_mpi: bool) -> Abi {
    if open_mpi { Abi::OpenMpi } else { Abi::Mpich }
}

fn with_mpi<T: Send>(py: Python<'_>, calls: impl FnOnce() -> roundel_mpi::Result<T> + Send) -> PyResult<T> {
    py.detach(calls).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
fn mpi_is_installed(py: Python<'_>, open_mpi: bool) -> bool {
    py.detach(|| roundel_mpi::is_installed(abi(open_mpi)))
}

/// Gives the rank, the size, whether threads may call at once, and the library's path.
#[pyfunction]
fn mpi_start(py: Python<'_>, open_mpi: bool, multithreaded: bool) -> PyResult<(usize, usize, bool, String)> {
    with_mpi(py, || {
        let mpi = Mpi::start(abi(open_mpi), multithreaded)?;
        mpi.world().map(|world| (world.rank, world.size, world.multithreaded, mpi.origin.clone()))
    })
}

#[pyfunction]
fn mpi_share(py: Python<'_>, open_mpi: bool, ranks: Vec<usize>, message: String) -> PyResult<String> {
    let shared = with_mpi(py, || Mpi::start(abi(open_mpi), true)?.share(&ranks, message.into()))?;
    Ok(String::from_utf8_lossy(&shared).into())
}

#[pyfunction]
fn mpi_finish(py: Python<'_>) -> PyResult<()> {
    with_mpi(py, Mpi::finish)
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Bootstrapped>()?;
    module.add_function(wrap_pyfunction!(hold_meeting, module)?)?;
    module.add_function(wrap_pyfunction!(attend_meeting, module)?)?;
    module.add_function(wrap_pyfunction!(mpi_is_installed, module)?)?;
    module.add_function(wrap_pyfunction!(mpi_start, module)?)?;
    module.add_function(wrap_pyfunction!(mpi_share, module)?)?;
    module.add_function(wrap_pyfunction!(mpi_finish, module)?)
}
