//! Stored checkpoints, for `load_checkpoint` and `horovod-checkpoint`.

use std::path::PathBuf;

use pyo3::exceptions::{PyFileNotFoundError, PyValueError};
use pyo3::prelude::*;
use roundel_checkpoint::{Entry, Error, Pickles, Result, SearchResult, Selection, Summary};

use super::buffers::{ByteArrays, StoredCheckpoint};
use super::source::{PackedTensor, PythonTensors};
use crate::errors::{call_back, checkpoint_exception};

fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| checkpoint_exception(py, error))
}

fn pickles(allow_pickle: bool) -> Pickles {
    if allow_pickle { Pickles::Allowed } else { Pickles::Refused }
}

/// A checkpoint, as a listing shows it.
#[pyclass(frozen, eq, module = "horovod._roundel")]
#[derive(PartialEq)]
struct CheckpointEntry(Entry);

#[pymethods]
impl CheckpointEntry {
    #[getter]
    fn step(&self) -> u64 {
        self.0.step
    }

    #[getter]
    fn file(&self) -> &str {
        &self.0.file
    }

    /// In seconds since 1970.
    #[getter]
    fn written(&self) -> i64 {
        self.0.written / 1000
    }
}

#[derive(IntoPyObject)]
struct CheckpointSummary {
    step: u64,
    ranks: u64,
    format: u32,
    bytes: u64,
    new_bytes: u64,
}

/// The step of the checkpoint that was used, what is wrong with later ones, and what was read into memory.
type Found = (u64, Vec<String>, Option<StoredCheckpoint>);

/// The checkpoints of a run, or one of them. A damaged one raises `ValueError`.
#[pyclass(frozen, module = "horovod._roundel")]
struct Checkpoints {
    selection: Selection,
    /// What to say if there is none.
    absence: String,
}

#[pymethods]
impl Checkpoints {
    #[new]
    fn new(py: Python<'_>, location: &str, step: Option<u64>) -> PyResult<Self> {
        let which = step.map(|step| format!(" of step {step}")).unwrap_or_default();
        let absence = format!(
            "{location} has no checkpoint{which}. Give a run's folder, or a file step-<number>.json in it."
        );
        Ok(Self { selection: detached(py, || Selection::open(location, step))?, absence })
    }

    fn entries(&self, py: Python<'_>) -> PyResult<Vec<CheckpointEntry>> {
        let entries = detached(py, || self.selection.entries())?;
        if entries.is_empty() {
            return Err(PyFileNotFoundError::new_err(self.absence.clone()));
        }
        Ok(entries.into_iter().map(CheckpointEntry).collect())
    }

    fn summarize(&self, py: Python<'_>, entry: &CheckpointEntry) -> PyResult<CheckpointSummary> {
        let Summary { header, format, bytes, new_bytes } =
            detached(py, || self.selection.summarize(&entry.0))?;
        Ok(CheckpointSummary { step: header.step, ranks: header.ranks, format, bytes, new_bytes })
    }

    fn verify(&self, py: Python<'_>, entry: &CheckpointEntry) -> PyResult<()> {
        detached(py, || self.selection.verify(&entry.0))
    }

    fn read(&self, py: Python<'_>, allow_pickle: bool) -> PyResult<Found> {
        let mut arrays = ByteArrays::default();
        let found = detached(py, || self.selection.read(pickles(allow_pickle), &mut arrays))?;
        self.finish(py, found, arrays)
    }

    fn export(
        &self,
        py: Python<'_>,
        target: PathBuf,
        rename: Py<PyAny>,
        allow_pickle: bool,
    ) -> PyResult<Found> {
        let mut arrays = ByteArrays::default();
        let rename =
            |names| call_back(|py| rename.bind(py).call1((names,))?.extract()).map_err(Error::Callback);
        let found =
            detached(py, || self.selection.export(&target, &rename, pickles(allow_pickle), &mut arrays))?;
        self.finish(py, found, arrays)
    }
}

impl Checkpoints {
    fn finish(&self, py: Python<'_>, found: SearchResult, arrays: ByteArrays) -> PyResult<Found> {
        match found {
            SearchResult { header: Some(header), damage } => Ok((header.step, damage, arrays.finish(py)?)),
            SearchResult { damage, .. } if damage.is_empty() => {
                Err(PyFileNotFoundError::new_err(self.absence.clone()))
            }
            SearchResult { damage, .. } => Err(PyValueError::new_err(damage.join(" "))),
        }
    }
}

#[pyfunction]
fn write_safetensors(py: Python<'_>, target: PathBuf, tensors: Vec<(String, PackedTensor)>) -> PyResult<()> {
    let (tensors, mut source) = PythonTensors::new(tensors)?;
    detached(py, || roundel_checkpoint::write_safetensors(&target, &tensors, &mut source))
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CheckpointEntry>()?;
    module.add_class::<Checkpoints>()?;
    module.add_class::<StoredCheckpoint>()?;
    module.add_function(wrap_pyfunction!(write_safetensors, module)?)
}
