//! Tells the engine which of the script's threads makes a call that has no name.

use std::cell::Cell;

use pyo3::prelude::*;
use roundel_engine::ThreadRole;

thread_local!(static HAS_LASTING_ROLE: Cell<bool> = const { Cell::new(false) });

/// Call this before each unnamed request. For most threads it asks Python only once.
#[pyfunction]
pub(crate) fn identify_thread(py: Python<'_>) -> PyResult<()> {
    if !HAS_LASTING_ROLE.get() {
        let (role, lasts) = py.import("horovod.common._threads")?.call_method0("current_role")?.extract()?;
        ThreadRole(role).assume();
        HAS_LASTING_ROLE.set(lasts);
    }
    Ok(())
}
