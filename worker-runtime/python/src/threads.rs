//! Tells the engine which of the script's threads makes a call that has no name.

use std::cell::Cell;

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
