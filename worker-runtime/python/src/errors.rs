//! Turns the engine's errors into Horovod's exceptions.

use pyo3::exceptions::{PyNotImplementedError, PyValueError};
use pyo3::prelude::*;
use roundel_engine::Error;

pyo3::import_exception!(horovod.common.exceptions, HorovodInternalError);
pyo3::import_exception!(horovod.common.exceptions, _MismatchError);
pyo3::import_exception!(horovod.common.exceptions, _JoinedError);
pyo3::import_exception!(horovod.common.exceptions, _DeviceError);
pyo3::import_exception!(horovod.common.exceptions, _OutOfMemoryError);
pyo3::import_exception!(horovod.common.exceptions, _IncurableError);

/// Runs Python's signal handlers. If one raises, the exception stays set for `exception` to find.
pub(crate) fn interrupted() -> bool {
    Python::attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err())
}

pub(crate) fn exception(py: Python<'_>, error: Error) -> PyErr {
    PyErr::take(py).unwrap_or_else(|| match error {
        Error::Invalid(problem) => PyValueError::new_err(problem),
        Error::Unsupported(problem) => PyNotImplementedError::new_err(problem),
        Error::Joined(problem) => _JoinedError::new_err(problem),
        Error::Rejected(problem) => _MismatchError::new_err(problem),
        Error::Device(_) => _DeviceError::new_err(error.to_string()),
        Error::OutOfMemory => _OutOfMemoryError::new_err(error.to_string()),
        Error::NcclKeepsFailing(..) => _IncurableError::new_err(error.to_string()),
        _ => HorovodInternalError::new_err(error.to_string()),
    })
}
