//! Errors on their way between Rust and Python: Horovod's exceptions, Ctrl-C, and what callbacks raise.

use std::cell::Cell;
use std::sync::Arc;

use pyo3::exceptions::{PyException, PyFloatingPointError, PyKeyboardInterrupt, PyNotImplementedError};
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use roundel_checkpoint::{CallbackError, Error as CheckpointError, InterruptCheck, SettingsError};
use roundel_config::InvalidVariable;
use roundel_engine::{AllocationError, Error, ErrorKind};
use roundel_session::{Error as SessionError, Interruption};

pyo3::import_exception!(horovod.common.exceptions, HorovodInternalError);
pyo3::import_exception!(horovod.common.exceptions, HostsUpdatedInterrupt);
pyo3::import_exception!(horovod.common.exceptions, _IncompatibleStateError);
pyo3::import_exception!(horovod.common.exceptions, _MismatchError);
pyo3::import_exception!(horovod.common.exceptions, _JoinedError);
pyo3::import_exception!(horovod.common.exceptions, _DeviceError);
pyo3::import_exception!(horovod.common.exceptions, _OutOfMemoryError);
pyo3::import_exception!(horovod.common.exceptions, _NonRetryableError);

/// Ends a wait when a signal handler raises, as that of Ctrl-C does.
pub(crate) const INTERRUPT_CHECK: InterruptCheck = InterruptCheck(Some(interrupted));

thread_local!(static IS_INTERRUPTIBLE: Cell<bool> = const { Cell::new(true) });

/// Runs `call` with waits that no signal ends. Python handles a signal afterwards.
pub(crate) fn without_interrupts<T>(call: impl FnOnce() -> T) -> T {
    let before = IS_INTERRUPTIBLE.replace(false);
    let result = call();
    IS_INTERRUPTIBLE.set(before);
    result
}

/// Runs Python's signal handlers. If one raises, the exception stays set for `exception` to find.
fn interrupted() -> bool {
    IS_INTERRUPTIBLE.get()
        && Python::try_attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err())
            .unwrap_or(false)
}

/// Calls into Python from code that has let go of the GIL, on any thread.
pub(crate) fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, CallbackError> {
    match Python::try_attach(call) {
        Some(result) => result.map_err(|error| Arc::new(error) as CallbackError),
        None => Err(Arc::new(std::io::Error::other("Python is exiting"))),
    }
}

/// The exception for an error of the engine. Its class tells `elastic.run` the error's kind.
pub(crate) fn exception(py: Python<'_>, error: Error) -> PyErr {
    let message = error.to_string();
    PyErr::take(py).unwrap_or_else(|| match (error.kind(), error) {
        (_, Error::Invalid(_)) => PyValueError::new_err(message),
        (_, Error::Unsupported(_)) => PyNotImplementedError::new_err(message),
        (_, Error::Joined(_)) => _JoinedError::new_err(message),
        (_, Error::Device(_)) => _DeviceError::new_err(message),
        (_, Error::OutOfMemory | Error::Allocation(AllocationError::OutOfMemory(_))) => {
            _OutOfMemoryError::new_err(message)
        }
        (ErrorKind::BadRequest, _) => _MismatchError::new_err(message),
        (ErrorKind::Fatal, _) => _NonRetryableError::new_err(message),
        (ErrorKind::Recoverable | ErrorKind::Interrupted, _) => HorovodInternalError::new_err(message),
    })
}

/// What a `HorovodInternalError` or a `HostsUpdatedInterrupt` means to an elastic loop.
pub(crate) fn interruption(error: &Bound<'_, PyAny>) -> PyResult<Interruption> {
    Ok(if error.is_instance_of::<HostsUpdatedInterrupt>() {
        Interruption::MembershipChanged { skip_sync: error.getattr("skip_sync")?.is_truthy()? }
    } else if error.is_instance_of::<_IncompatibleStateError>() {
        let ranks = error.getattr("obstacles")?.cast_into::<PyDict>()?.keys().extract()?;
        Interruption::IncompatibleState { ranks, description: error.to_string() }
    } else if error.is_instance_of::<_NonRetryableError>() {
        Interruption::NonRetryableFailure
    } else {
        Interruption::RetryableFailure
    })
}

pub(crate) fn session_exception(py: Python<'_>, error: SessionError) -> PyErr {
    match error {
        SessionError::Engine(error) => exception(py, error),
        SessionError::Checkpoint(error) => checkpoint_exception(py, error),
        SessionError::Callback(error) | SessionError::CallbackInterrupted(error) => {
            callback_exception(py, &error)
        }
        SessionError::Parted(message) => _MismatchError::new_err(message),
        SessionError::Variable(error) => variable_exception(py, error),
        SessionError::InvalidLaunch(_) | SessionError::Mpi(_) => PyValueError::new_err(error.to_string()),
        SessionError::NotInitialized | SessionError::Forked | SessionError::StartTimeout(_) => {
            HorovodInternalError::new_err(error.to_string())
        }
    }
}

pub(crate) fn checkpoint_exception(py: Python<'_>, error: CheckpointError) -> PyErr {
    let message = error.to_string();
    PyErr::take(py).unwrap_or_else(|| match error {
        CheckpointError::Unavailable(_) => PyOSError::new_err(message),
        CheckpointError::Damaged(_) | CheckpointError::Incomplete(_) => PyValueError::new_err(message),
        CheckpointError::NotFinite(_) => PyFloatingPointError::new_err(message),
        CheckpointError::Newer(_)
        | CheckpointError::LostWork(_)
        | CheckpointError::NothingToResume(_)
        | CheckpointError::RunInUse(_) => PyRuntimeError::new_err(message),
        CheckpointError::NotSerializable(error) => {
            serialization_exception(py, callback_exception(py, &error))
        }
        CheckpointError::Callback(error) => callback_exception(py, &error),
        CheckpointError::Interrupted => PyKeyboardInterrupt::new_err(()),
    })
}

fn serialization_exception(py: Python<'_>, cause: PyErr) -> PyErr {
    // Ctrl-C says nothing about the state.
    if !cause.is_instance_of::<PyException>(py) {
        return cause;
    }
    let error =
        PyValueError::new_err(format!("The state cannot be saved in a checkpoint: {}", cause.value(py)));
    error.set_cause(py, Some(cause));
    error
}

/// The very exception that the callback has raised.
fn callback_exception(py: Python<'_>, error: &CallbackError) -> PyErr {
    match error.downcast_ref::<PyErr>() {
        Some(raised) => raised.clone_ref(py),
        None => PyRuntimeError::new_err(error.to_string()),
    }
}

pub(crate) fn settings_exception(py: Python<'_>, error: SettingsError) -> PyErr {
    match error {
        SettingsError::Variable(error) => variable_exception(py, error),
        SettingsError::RunId(_) | SettingsError::UnnamedRestart(_) => {
            PyValueError::new_err(error.to_string())
        }
    }
}

/// The value is quoted as Python would.
pub(crate) fn variable_exception(
    py: Python<'_>,
    InvalidVariable { name, expected, value }: InvalidVariable,
) -> PyErr {
    PyValueError::new_err(format!("{name} must be {expected}, not {:?}.", PyString::new(py, &value)))
}
