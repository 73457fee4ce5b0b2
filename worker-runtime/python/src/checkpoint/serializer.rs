//! A script's state, as the checkpointer saves and resumes it.

use pyo3::prelude::*;
use roundel_checkpoint::{Contents, Error, Export, Import, PartBuffers, Pickles, Region, Result};
use roundel_checkpoint::{Serializer, Tensor, TensorSource};

use super::buffers::ByteArrays;
use super::source::{PythonRegion, PythonTensors, region};
use crate::errors::call_back;

fn call<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    call_back(call).map_err(Error::Callback)
}

/// A `horovod.common._state_serializer.StateSerializer`.
pub(crate) struct PythonSerializer(pub(crate) Py<PyAny>);

impl Serializer for PythonSerializer {
    fn export_obstacle(&self) -> Result<Option<String>> {
        call(|py| self.0.bind(py).call_method0("export_obstacle")?.extract())
    }

    fn export(&self) -> Result<Box<dyn Export + '_>> {
        let values = call(|py| self.0.call_method0(py, "export"))?;
        Ok(Box::new(PythonExport { serializer: &self.0, values, tensors: PythonTensors::default() }))
    }

    fn end_export(&self) -> Result<()> {
        call(|py| self.0.call_method0(py, "end_export").map(drop))
    }

    fn begin_import(&self) -> Box<dyn Import + '_> {
        Box::new(PythonImport { serializer: &self.0, arrays: ByteArrays::default() })
    }
}

struct PythonExport<'a> {
    serializer: &'a Py<PyAny>,
    values: Py<PyAny>,
    tensors: PythonTensors,
}

impl TensorSource for PythonExport<'_> {
    fn bytes(&mut self, index: usize) -> Result<&[u8]> {
        self.tensors.bytes(index)
    }
}

impl Export for PythonExport<'_> {
    fn non_finite_weights(&self) -> Result<Vec<String>> {
        call(|py| self.serializer.bind(py).call_method1("non_finite_weights", (&self.values,))?.extract())
    }

    fn serialize(&mut self) -> Result<Contents> {
        call(|py| {
            let (state, named) =
                self.serializer.bind(py).call_method1("serialize", (&self.values,))?.extract()?;
            let (tensors, source) = PythonTensors::new(named)?;
            self.tensors = source;
            Ok(Contents { state, tensors })
        })
    }
}

struct PythonImport<'a> {
    serializer: &'a Py<PyAny>,
    arrays: ByteArrays,
}

impl PartBuffers for PythonImport<'_> {
    fn prepare(
        &mut self,
        state: Option<&str>,
        tensors: &[Tensor],
        pickles: Pickles,
    ) -> Result<Vec<Option<Region>>> {
        self.arrays.prepare(state, tensors, pickles)?;
        // Only the pickle of format 1 says what its parts are, so they are read whole.
        let shapes: Vec<_> = tensors.iter().map(|tensor| (&tensor.name, &tensor.shape)).collect();
        let shapes = if state.is_some() { shapes } else { Vec::new() };
        let regions: Vec<Option<PythonRegion>> =
            call(|py| self.serializer.bind(py).call_method1("begin_load", (shapes,))?.extract())?;
        Ok(regions.into_iter().map(|each| each.map(region)).collect())
    }

    fn buffer(&mut self, index: usize, length: usize) -> Result<&mut [u8]> {
        self.arrays.buffer(index, length)
    }
}

impl Import for PythonImport<'_> {
    fn finish(self: Box<Self>) -> Result<()> {
        call(|py| self.serializer.call_method1(py, "load", (self.arrays.finish(py)?,)).map(drop))
    }
}
