//! Checkpoints' bytes on their way between a store and Python's objects. They are never copied here.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use pyo3::exceptions::{PyFileNotFoundError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyList};
use roundel_checkpoint::{Error, Export, Import, PartBuffers, Result, SearchResult, Serializer, Store};

use crate::errors::{call_back, checkpoint_exception};

fn call<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    call_back(call).map_err(Error::Callback)
}

/// A `horovod.common._serialization.StateSerializer`.
pub(crate) struct PythonSerializer(pub(crate) Py<PyAny>);

impl Serializer for PythonSerializer {
    fn export_obstacle(&self) -> Result<Option<String>> {
        call(|py| self.0.bind(py).call_method0("export_obstacle")?.extract())
    }

    fn export(&self) -> Result<Box<dyn Export + '_>> {
        let values = call(|py| self.0.call_method0(py, "export"))?;
        Ok(Box::new(PythonExport { serializer: &self.0, values, parts: Vec::new(), fetched: None }))
    }

    fn end_export(&self) -> Result<()> {
        call(|py| self.0.call_method0(py, "end_export").map(drop))
    }

    fn begin_import(&self) -> Box<dyn Import + '_> {
        Box::new(PythonImport { serializer: &self.0, parts: ByteArrays::default() })
    }
}

/// A `horovod.common._serialization.Part`.
#[derive(FromPyObject)]
struct Part {
    length: u64,
    fetch: Py<PyAny>,
}

/// What a part's `fetch` returns.
#[derive(FromPyObject)]
enum Fetched {
    Bytes(PyBackedBytes),
    /// A `horovod.common._serialization.HostBytes`.
    Memory {
        #[pyo3(attribute("owner"))]
        _owner: Py<PyAny>,
        address: usize,
        length: usize,
    },
}

impl Fetched {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Memory { length: 0, .. } => &[],
            // SAFETY: the codec gives the address of this many contiguous bytes, which `_owner` keeps
            // alive. They belong to a commit, which nothing changes while it is exported.
            Self::Memory { address, length, .. } => unsafe {
                std::slice::from_raw_parts(*address as *const u8, *length)
            },
        }
    }
}

struct PythonExport<'a> {
    serializer: &'a Py<PyAny>,
    values: Py<PyAny>,
    parts: Vec<Part>,
    fetched: Option<Fetched>,
}

impl Export for PythonExport<'_> {
    fn non_finite_weights(&self) -> Result<Vec<String>> {
        call(|py| self.serializer.bind(py).call_method1("non_finite_weights", (&self.values,))?.extract())
    }

    fn serialize(&mut self) -> Result<Vec<u64>> {
        self.parts =
            call(|py| self.serializer.bind(py).call_method1("serialize", (&self.values,))?.extract())?;
        Ok(self.parts.iter().map(|part| part.length).collect())
    }

    fn part(&mut self, index: usize) -> Result<&[u8]> {
        let fetched = call(|py| {
            // The last part may be a copy from a GPU, and is freed before the next is made.
            self.fetched = None;
            self.parts[index].fetch.bind(py).call0()?.extract()
        })?;
        Ok(self.fetched.insert(fetched).bytes())
    }
}

#[derive(Default)]
struct ByteArrays(Vec<Py<PyByteArray>>);

impl PartBuffers for ByteArrays {
    fn push(&mut self, length: usize) -> Result<&mut [u8]> {
        let address = call(|py| {
            // This is also where Ctrl-C ends a long download.
            py.check_signals()?;
            let array = PyByteArray::new_with(py, length, |_| Ok(()))?;
            let address = array.data();
            self.0.push(array.unbind());
            Ok(address)
        })?;
        // SAFETY: the array has this many bytes, at an address that is not null even if that is 0. `self`
        // keeps it alive, and no Python code has a reference through which to resize or read it.
        Ok(unsafe { std::slice::from_raw_parts_mut(address, length) })
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

struct PythonImport<'a> {
    serializer: &'a Py<PyAny>,
    parts: ByteArrays,
}

impl PartBuffers for PythonImport<'_> {
    fn push(&mut self, length: usize) -> Result<&mut [u8]> {
        self.parts.push(length)
    }

    fn clear(&mut self) {
        self.parts.clear();
    }
}

impl Import for PythonImport<'_> {
    fn finish(self: Box<Self>) -> Result<()> {
        call(|py| self.serializer.call_method1(py, "load", (self.parts.0,)).map(drop))
    }
}

/// A checkpoint's parts, not yet deserialized.
#[pyclass(frozen, get_all, module = "horovod._roundel")]
struct StoredCheckpoint {
    step: u64,
    parts: Py<PyList>,
    /// What is wrong with the later checkpoints that were passed over.
    damage: Vec<String>,
}

/// Reads the latest valid checkpoint in a run's folder, or that of `step`.
#[pyfunction]
fn read_checkpoint(py: Python<'_>, folder: &str, step: Option<u64>) -> PyResult<StoredCheckpoint> {
    let (location, run) = folder.trim_end_matches('/').rsplit_once('/').unwrap_or((".", folder));
    let mut parts = ByteArrays::default();
    let found = py.detach(|| {
        let store = Store::open(&format!("{location}/"))?;
        let mut entries = store.list(run)?;
        entries.retain(|entry| step.is_none_or(|step| step == entry.step));
        roundel_checkpoint::read_first_valid(&store, run, &entries, &mut parts)
    });
    match found.map_err(|error| checkpoint_exception(py, error))? {
        SearchResult { header: Some(header), damage } => {
            Ok(StoredCheckpoint { step: header.step, parts: PyList::new(py, parts.0)?.unbind(), damage })
        }
        SearchResult { damage, .. } if damage.is_empty() => {
            let which = step.map(|step| format!(" of step {step}")).unwrap_or_default();
            Err(PyFileNotFoundError::new_err(format!("{folder} has no checkpoint{which}.")))
        }
        SearchResult { damage, .. } => Err(PyValueError::new_err(damage.join(" "))),
    }
}

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<StoredCheckpoint>()?;
    module.add_function(wrap_pyfunction!(read_checkpoint, module)?)
}
