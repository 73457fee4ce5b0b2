//! The programs that the wheel installs as Python scripts.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs `horovodrun`, and returns its exit code, or `None` for `--check-build`.
#[pyfunction]
pub(crate) fn horovodrun(
    py: Python<'_>,
    arguments: Vec<OsString>,
    remote_command: Vec<String>,
) -> Option<u8> {
    py.detach(|| roundel_agent::horovodrun(&arguments, remote_command))
}

/// What is wrong with these arguments of `horovodrun`, if anything.
#[pyfunction]
pub(crate) fn check_horovodrun(arguments: Vec<OsString>) -> Option<String> {
    roundel_agent::check_horovodrun(&arguments)
}

/// Runs `roundel-agent`, and returns its exit code.
#[pyfunction]
pub(crate) fn agent(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| roundel_agent::agent(arguments))
}
