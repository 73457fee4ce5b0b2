//! `horovod._roundel`, the private native module of the `horovod` package. It turns Python's
//! arguments into engine requests and the engine's errors into Horovod's exceptions. A tensor
//! arrives as an address and the object that keeps it alive, or through a TensorFlow kernel.

mod checkpoint;
mod engine;
mod errors;
mod launch;
mod operation;
mod session;
mod stacks;
mod tensor;
mod tensorflow;
mod threads;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use roundel_collectives::{CostModel, Link, Overrides, Placement};

/// Runs `horovodrun`, and returns its exit code, or `None` for `--check-build`.
#[pyfunction]
fn horovodrun(py: Python<'_>, arguments: Vec<OsString>, remote_command: Vec<String>) -> Option<u8> {
    py.detach(|| roundel_agent::horovodrun(&arguments, remote_command))
}

/// What is wrong with these arguments of `horovodrun`, if anything.
#[pyfunction]
fn check_horovodrun(arguments: Vec<OsString>) -> Option<String> {
    roundel_agent::check_horovodrun(&arguments)
}

/// Runs `roundel-agent`, and returns its exit code.
#[pyfunction]
fn agent(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| roundel_agent::agent(arguments))
}

/// The CUDA driver's version.
#[pyfunction]
fn cuda_version() -> PyResult<u32> {
    roundel_gpu::driver_version().map_err(|error| PyOSError::new_err(error.to_string()))
}

/// NCCL's version as a code and as text, and where it was found.
#[pyfunction]
fn nccl_version(py: Python<'_>) -> PyResult<(u32, String, String)> {
    let library =
        py.detach(roundel_gpu::nccl::library).map_err(|error| PyOSError::new_err(error.to_string()))?;
    Ok((library.version.0, library.version.to_string(), library.origin.clone()))
}

/// Names the folders in which pip's NCCL is looked for.
#[pyfunction]
fn search_python_path(folders: Vec<PathBuf>) {
    roundel_gpu::nccl::search_python_path(folders);
}

/// The cost model's seconds for an allreduce, given the network's latency and seconds per byte.
#[pyfunction]
fn predict(
    hosts: NonZeroUsize,
    slots: NonZeroUsize,
    bytes: usize,
    network: (f64, f64),
    hierarchical: bool,
) -> f64 {
    let placement = Placement { ranks: hosts.get() * slots.get(), hosts: hosts.get(), slots: slots.get() };
    let model = CostModel {
        network: Link { latency: network.0, seconds_per_byte: network.1 },
        ..CostModel::default()
    };
    let overrides = Overrides { algorithm: None, hierarchical: Some(hierarchical) };
    model.seconds(model.best(overrides, placement, bytes), placement, bytes)
}

#[pymodule]
fn _roundel(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DATA_TYPES", roundel_collectives::DataType::ALL.map(|dtype| dtype.to_string()))?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Pending>()?;
    module.add_class::<tensor::Gathered>()?;
    session::add_to(module)?;
    module.add_function(wrap_pyfunction!(threads::identify_thread, module)?)?;
    module.add_function(wrap_pyfunction!(predict, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_version, module)?)?;
    module.add_function(wrap_pyfunction!(nccl_version, module)?)?;
    module.add_function(wrap_pyfunction!(search_python_path, module)?)?;
    module.add_function(wrap_pyfunction!(tensorflow::register_tensorflow_ops, module)?)?;
    module.add_function(wrap_pyfunction!(tensorflow::use_in_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(check_horovodrun, module)?)?;
    module.add_function(wrap_pyfunction!(horovodrun, module)?)?;
    module.add_function(wrap_pyfunction!(agent, module)?)
}
