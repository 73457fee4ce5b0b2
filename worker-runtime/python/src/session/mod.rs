//! A process's part in its job: joining, commits, changes of membership, and leaving.

mod elastic_loop;
mod protected_run;
mod replicas;
mod runtime;
mod state;

use pyo3::prelude::*;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<runtime::Runtime>()?;
    module.add_class::<runtime::Decision>()?;
    module.add_class::<state::CommitRecord>()?;
    module.add_class::<elastic_loop::ElasticLoop>()?;
    module.add_class::<elastic_loop::Action>()?;
    module.add_class::<protected_run::ProtectedRun>()?;
    module.add_class::<protected_run::Next>()?;
    module.add_class::<replicas::ReplicaKind>()?;
    module.add_function(wrap_pyfunction!(replicas::checksum, module)?)?;
    crate::checkpoint::add_to(module)?;
    crate::launch::add_to(module)
}
