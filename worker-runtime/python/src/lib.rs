//! `horovod._roundel`, the private native module of the `horovod` package. It turns Python's
//! arguments into engine requests and the engine's errors into Horovod's exceptions. It knows no
//! framework: a tensor arrives as an address, and the object that keeps it alive.

mod checkpoint;
mod session;
mod tensor;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs `horovodrun`, and returns its exit code.
#[pyfunction]
fn horovodrun(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| roundel_agent::horovodrun(arguments))
}

/// Runs `roundel-agent`, and returns its exit code.
#[pyfunction]
fn agent(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| roundel_agent::agent(arguments))
}

#[pymodule]
fn _roundel(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DATA_TYPES", roundel_collectives::DataType::ALL.map(|dtype| dtype.to_string()))?;
    module.add_class::<session::Session>()?;
    module.add_class::<session::Pending>()?;
    module.add_class::<checkpoint::Store>()?;
    module.add_class::<tensor::Gathered>()?;
    module.add_function(wrap_pyfunction!(horovodrun, module)?)?;
    module.add_function(wrap_pyfunction!(agent, module)?)
}
