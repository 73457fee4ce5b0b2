//! The script's threads: which of them makes a call that has no name, and how many cores they have.

use std::cell::Cell;
use std::sync::LazyLock;

use pyo3::prelude::*;
use roundel_engine::ThreadRole;

thread_local!(static HAS_LASTING_ROLE: Cell<bool> = const { Cell::new(false) });

/// `horovod.common._threads.Role`.
#[derive(FromPyObject)]
struct Role {
    number: u32,
    is_lasting: bool,
}

/// Gives this thread its role, which each unnamed request needs. For most threads it asks Python only once.
#[pyfunction]
pub(crate) fn identify_thread(py: Python<'_>) -> PyResult<()> {
    if !HAS_LASTING_ROLE.get() {
        let role: Role = py.import("horovod.common._threads")?.call_method0("current_role")?.extract()?;
        ThreadRole(role.number).assume();
        HAS_LASTING_ROLE.set(role.is_lasting);
    }
    Ok(())
}

/// How many cores this process could use when it first asked. It heeds a container's quota.
#[pyfunction]
pub(crate) fn usable_cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}
