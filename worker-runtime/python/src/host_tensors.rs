//! Works on many of a framework's tensors in one call, where a loop in Python would cost more than the work.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use dlpark::ffi::{
    DLDeviceType, DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI,
    DLPackExchangeAPIHeader, DLTensor,
};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyType};
use roundel_collectives::DataType;
use roundel_engine::{HostMemory, Layout, Tensor};

use crate::bulk_copy;
use crate::dlpack::{data_type, is_contiguous};
use crate::tensor::{Access, Region, TensorRef};

/// A view keeps its shape on the stack, so a tensor with more dimensions has none.
const MAX_DIMENSIONS: usize = 8;

/// A contiguous tensor in host memory. It is valid until Python code runs that could free the tensor.
pub(crate) struct HostView {
    pub(crate) region: Region,
    pub(crate) dtype: DataType,
    extents: [usize; MAX_DIMENSIONS],
    dimensions: usize,
}

impl HostView {
    fn new(address: usize, dtype: DataType, shape: impl ExactSizeIterator<Item = usize>) -> Option<Self> {
        let (mut extents, dimensions) = ([0; MAX_DIMENSIONS], shape.len());
        let mut length = dtype.size();
        for (slot, extent) in extents.get_mut(..dimensions)?.iter_mut().zip(shape) {
            *slot = extent;
            length *= extent;
        }
        let region = Region { address, length };
        (address != 0 || length == 0).then_some(Self { region, dtype, extents, dimensions })
    }

    fn of(tensor: &DLTensor) -> Option<Self> {
        let dimensions = usize::try_from(tensor.ndim).ok()?;
        let [shape, strides] = [tensor.shape, tensor.strides].map(|array| match dimensions {
            0 => &[],
            // SAFETY: from DLPack 1.2 on, both arrays have `ndim` entries, and may be null only if that is 0.
            _ => unsafe { std::slice::from_raw_parts(array, dimensions) },
        });
        if tensor.device.device_type != DLDeviceType::CPU || !is_contiguous(shape, Some(strides)) {
            return None;
        }
        let address = tensor.data as usize + tensor.byte_offset as usize;
        Self::new(address, data_type(tensor.dtype).ok()?, shape.iter().map(|extent| *extent as usize))
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.extents[..self.dimensions]
    }
}

/// The function of DLPack's C exchange interface that describes a tensor, if the tensor's type has one.
///
/// `dlpark` calls it only together with one that asks for a stream, which takes as long again.
fn exchange_function(tensor: &Bound<'_, PyAny>) -> PyResult<DLPackDLTensorFromPyObjectNoSync> {
    let Some(capsule) = tensor.get_type().getattr_opt("__dlpack_c_exchange_api__")? else { return Ok(None) };
    let table = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: a capsule of this name points to a table that lasts for good, and begins with its version.
    if unsafe { table.cast::<DLPackExchangeAPIHeader>().as_ref() }.version.major != DLPACK_MAJOR_VERSION {
        return Ok(None);
    }
    // SAFETY: that version has this layout.
    Ok(unsafe { table.cast::<DLPackExchangeAPI>().as_ref() }.dltensor_from_py_object_no_sync)
}

/// One framework's tensors, as far as they are contiguous, in host memory and of a type that the engine knows.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct HostTensors {
    /// A subclass may keep its elements elsewhere, so only these exact types count.
    types: Vec<Py<PyType>>,
    exchange: DLPackDLTensorFromPyObjectNoSync,
    /// Gives a `TensorRef` or `None`, for a framework that is older than the exchange interface.
    describe: Py<PyAny>,
    /// Gives what keeps a tensor's memory alive, even if the tensor is pointed at other memory.
    owner_of: Py<PyAny>,
}

#[pymethods]
impl HostTensors {
    #[new]
    fn new(examples: Vec<Bound<'_, PyAny>>, describe: Py<PyAny>, owner_of: Py<PyAny>) -> PyResult<Self> {
        Ok(Self {
            types: examples.iter().map(|example| example.get_type().unbind()).collect(),
            exchange: examples.first().map(exchange_function).transpose()?.flatten(),
            describe,
            owner_of,
        })
    }

    /// All of `tensors` as one of one dimension, with no copy. `owner` must keep their memory alive.
    fn concatenation(&self, tensors: &Bound<'_, PyList>, owner: Py<PyAny>) -> Option<TensorRef> {
        let views: Vec<_> = tensors.iter().map(|tensor| self.view(&tensor)).collect::<Option<_>>()?;
        let dtype = views.first()?.dtype;
        let regions = views.iter().map(|view| (view.dtype == dtype).then_some(view.region));
        Some(TensorRef::concatenation(owner, dtype, regions.collect::<Option<_>>()?))
    }

    /// Copies each source of up to `max_bytes` to its target, if they have one type and shape. Gives the
    /// indices of the others.
    fn copy(&self, targets: &Bound<'_, PyList>, sources: &Bound<'_, PyList>, max_bytes: usize) -> Vec<usize> {
        let (mut pairs, mut left) = (Vec::new(), Vec::new());
        for (index, (target, source)) in targets.iter().zip(sources).enumerate() {
            match self.view(&target).zip(self.view(&source)) {
                Some((to, from))
                    if (to.dtype, to.shape()) == (from.dtype, from.shape())
                        && to.region.length <= max_bytes =>
                {
                    pairs.push((to.region, from.region));
                }
                _ => left.push(index),
            }
        }
        targets.py().detach(|| bulk_copy::copy_all(&pairs));
        left
    }

    /// A checksum of up to `bytes` from the middle of each tensor. It passes over those that it cannot read.
    fn checksum_of_middles(&self, tensors: &Bound<'_, PyList>, bytes: usize) -> u32 {
        let mut middles = Vec::with_capacity(tensors.len() * bytes);
        for mut view in tensors.iter().filter_map(|tensor| self.view(&tensor)) {
            let whole = view.region.bytes();
            let start = whole.len().saturating_sub(bytes) / 2;
            middles.extend_from_slice(&whole[start..whole.len().min(start + bytes)]);
        }
        roundel_session::checksum(&middles)
    }
}

impl HostTensors {
    /// The tensor of which `view` is, for a request that may outlast the call.
    pub(crate) fn lend(&self, tensor: &Bound<'_, PyAny>, view: &HostView) -> PyResult<Tensor> {
        let (owner, layout) = (
            self.owner_of.call1(tensor.py(), (tensor,))?,
            Layout { dtype: view.dtype, shape: view.shape().into() },
        );
        Ok(TensorRef::new(owner, view.region.address, layout, None, Access::Writable)?
            .for_reading(tensor.py()))
    }

    /// `None` also for a tensor that the framework refuses to describe, such as a sparse one.
    pub(crate) fn view(&self, tensor: &Bound<'_, PyAny>) -> Option<HostView> {
        if !self.types.iter().any(|kind| kind.as_ptr() == tensor.get_type_ptr().cast()) {
            return None;
        }
        match self.exchange {
            Some(describe) => {
                let mut described = DLTensor::default();
                // SAFETY: the tensor is of the type that the function came from, or of a subclass.
                if unsafe { describe(tensor.as_ptr().cast(), &mut described) } != 0 {
                    PyErr::take(tensor.py());
                    return None;
                }
                HostView::of(&described)
            }
            None => {
                let described = self.describe.bind(tensor.py()).call1((tensor,)).ok()?;
                let (region, layout) = described.cast::<TensorRef>().ok()?.get().on_host()?;
                HostView::new(region.address, layout.dtype, layout.shape.iter().copied())
            }
        }
    }
}
