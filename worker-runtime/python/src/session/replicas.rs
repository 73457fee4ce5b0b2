//! A script's weights and settings, as a comparison of the ranks calls them.

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel_engine::Buffer;
use roundel_session::{Distance, Error, Replica, Replicas, Result};

use crate::errors::call_back;
use crate::tensor::TensorRef;

/// The checksum of a tensor in host memory. Other threads of Python's run meanwhile.
#[pyfunction]
pub(super) fn checksum(py: Python<'_>, tensor: &TensorRef) -> PyResult<u32> {
    let mut tensor = tensor.for_reading(py);
    if matches!(tensor.buffer, Buffer::Device(_)) {
        return Err(PyValueError::new_err("a checksum needs a tensor in host memory"));
    }
    let bytes = &*tensor.host_bytes();
    Ok(py.detach(|| roundel_session::checksum(bytes)))
}

/// Why a value should be the same on all ranks.
#[pyclass(frozen, eq, from_py_object, module = "horovod._roundel", rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReplicaKind {
    Trained,
    Frozen,
    Setting,
}

impl From<ReplicaKind> for roundel_session::ReplicaKind {
    fn from(kind: ReplicaKind) -> Self {
        match kind {
            ReplicaKind::Trained => Self::Trained,
            ReplicaKind::Frozen => Self::Frozen,
            ReplicaKind::Setting => Self::Setting,
        }
    }
}

/// A `horovod.common._replicas.Replicas`.
pub(super) struct PythonReplicas(pub(super) Py<PyAny>);

impl PythonReplicas {
    fn call<T>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
        extract: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        call_back(|py| extract(self.0.bind(py).call_method1(method, arguments)?)).map_err(Error::Callback)
    }
}

impl Replicas for PythonReplicas {
    fn read(&self, skipped: &[String]) -> Result<Vec<Replica>> {
        let read: Vec<(String, String, ReplicaKind, u64)> =
            self.call("read", (skipped,), |list| list.extract())?;
        Ok(read
            .into_iter()
            .map(|(key, name, kind, value)| Replica { key, name, kind: kind.into(), value })
            .collect())
    }

    fn distance(&self, key: &str, root: usize) -> Result<Distance> {
        let (elements, gap, magnitude, epsilon) =
            self.call("distance", (key, root), |tuple| tuple.extract())?;
        Ok(Distance { elements, gap, magnitude, epsilon })
    }

    fn share_weight(&self, key: &str, root: usize, takes: bool) -> Result<()> {
        self.call("share_weight", (key, root, takes), |_| Ok(()))
    }

    fn share_optimizers(&self, root: usize, takes: bool) -> Result<()> {
        self.call("share_optimizers", (root, takes), |_| Ok(()))
    }

    fn advice(&self) -> Result<String> {
        self.call("advice", (), |text| text.extract())
    }
}
