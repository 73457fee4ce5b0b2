//! Python's byte arrays, as the target of a checkpoint that is read.
#![expect(unsafe_code, reason = "the arrays are filled without the GIL")]

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyList};
use roundel_checkpoint::{Error, PartBuffers, Pickles, Region, Result, Tensor};

use crate::errors::call_back;

/// A checkpoint that has been read and checked, and not yet deserialized.
#[pyclass(frozen, get_all, module = "horovod._roundel")]
pub(super) struct StoredCheckpoint {
    /// Format 1 has none.
    state: Option<String>,
    /// The name, the type, the whole shape and the bytes of each.
    tensors: Py<PyList>,
    allows_pickle: bool,
}

struct Filled {
    state: Option<String>,
    tensors: Vec<(Tensor, Option<Py<PyByteArray>>)>,
    pickles: Pickles,
}

#[derive(Default)]
pub(super) struct ByteArrays(Option<Filled>);

impl ByteArrays {
    /// What has been read, if anything.
    pub(super) fn finish(self, py: Python<'_>) -> PyResult<Option<StoredCheckpoint>> {
        let Some(Filled { state, tensors, pickles }) = self.0 else { return Ok(None) };
        let describe = |(each, data): (Tensor, _)| (each.name, format!("{:?}", each.dtype), each.shape, data);
        let tensors = PyList::new(py, tensors.into_iter().map(describe))?.unbind();
        Ok(Some(StoredCheckpoint { state, tensors, allows_pickle: pickles == Pickles::Allowed }))
    }
}

impl PartBuffers for ByteArrays {
    fn prepare(
        &mut self,
        state: Option<&str>,
        tensors: &[Tensor],
        pickles: Pickles,
    ) -> Result<Vec<Option<Region>>> {
        let unread = tensors.iter().map(|tensor| (tensor.clone(), None)).collect();
        self.0 = Some(Filled { state: state.map(String::from), tensors: unread, pickles });
        Ok(vec![None; tensors.len()])
    }

    fn buffer(&mut self, index: usize, length: usize) -> Result<&mut [u8]> {
        let Some((_, slot)) = self.0.as_mut().and_then(|filled| filled.tensors.get_mut(index)) else {
            return Err(Error::Incomplete(format!("there is no buffer {index}")));
        };
        let memory = call_back(|py| {
            // This is also where Ctrl-C ends a long download.
            py.check_signals()?;
            let array = match slot {
                Some(array) => array,
                None => slot.insert(PyByteArray::new_with(py, length, |_| Ok(()))?.unbind()),
            };
            Ok((array.bind(py).data(), array.bind(py).len()))
        });
        let (address, length) = memory.map_err(Error::Callback)?;
        // SAFETY: the array has this many bytes, at an address that is not null even if that is 0. `self`
        // keeps it alive, and no Python code has a reference through which to resize or read it.
        Ok(unsafe { std::slice::from_raw_parts_mut(address, length) })
    }
}
