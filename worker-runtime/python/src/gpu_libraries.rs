//! Which CUDA driver and which NCCL this process finds.

use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// The NCCL that the engine would use.
#[pyclass(frozen, get_all, module = "horovod._roundel")]
pub(crate) struct NcclLibrary {
    /// NCCL's own code for its version, such as 22703.
    version_code: u32,
    /// The same for people, such as 2.27.3.
    version: String,
    /// Where it was found.
    origin: String,
}

/// The CUDA driver's version, such as 12080 for 12.8.
#[pyfunction]
pub(crate) fn cuda_version() -> PyResult<u32> {
    roundel_gpu::driver_version().map_err(|error| PyOSError::new_err(error.to_string()))
}

/// Loads NCCL, unless it is loaded already.
#[pyfunction]
pub(crate) fn find_nccl(py: Python<'_>) -> PyResult<NcclLibrary> {
    let library =
        py.detach(roundel_gpu::nccl::library).map_err(|error| PyOSError::new_err(error.to_string()))?;
    Ok(NcclLibrary {
        version_code: library.version.0,
        version: library.version.to_string(),
        origin: library.origin.clone(),
    })
}

/// Names the folders in which pip's NCCL is looked for.
#[pyfunction]
pub(crate) fn search_python_path(folders: Vec<PathBuf>) {
    roundel_gpu::nccl::search_python_path(folders);
}
