//! Works on many of a framework's tensors in one call, where a loop in Python would cost more than the work.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use dlpark::ffi::{DLDeviceType, DLTensor};
use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};
use roundel_collectives::DataType;
use roundel_engine::HostMemory;

use crate::dlpack::{data_type, is_contiguous};
use crate::tensor::{Region, TensorRef};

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
        // SAFETY: from DLPack 1.2 on, both arrays have `ndim` entries, and may be null only if that is 0.
        let [shape, strides] = [tensor.shape, tensor.strides].map(|array| match dimensions {
            0 => &[],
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

/// DLPack's C exchange interface, which describes a tensor with no call into Python.
struct Exchange(ExchangeApi);

// SAFETY: it points to a constant table of functions, which lasts as long as the process.
unsafe impl Send for Exchange {}
// SAFETY: as above.
unsafe impl Sync for Exchange {}

/// One framework's tensors, as far as they are contiguous, in host memory and of a type that the engine knows.
#[pyclass(frozen, module = "horovod._roundel")]
pub(crate) struct HostTensors {
    /// A subclass may keep its elements elsewhere, so only these exact types count.
    types: Vec<Py<PyType>>,
    exchange: Option<Exchange>,
    /// Gives a `TensorRef` or `None`, for a framework that is older than the exchange interface.
    describe: Py<PyAny>,
}

#[pymethods]
impl HostTensors {
    #[new]
    fn new(examples: Vec<Bound<'_, PyAny>>, describe: Py<PyAny>) -> PyResult<Self> {
        let exchange = examples.first().map(|first| ExchangeApi::from_object(first.as_borrowed()));
        Ok(Self {
            types: examples.iter().map(|example| example.get_type().unbind()).collect(),
            exchange: exchange.transpose()?.flatten().map(Exchange),
            describe,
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
        let mut left = Vec::new();
        for (index, (target, source)) in targets.iter().zip(sources).enumerate() {
            match self.view(&target).zip(self.view(&source)) {
                Some((to, from))
                    if (to.dtype, to.shape()) == (from.dtype, from.shape())
                        && to.region.length <= max_bytes =>
                {
                    to.region.copy_from(from.region);
                }
                _ => left.push(index),
            }
        }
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
    /// `None` also for a tensor that the framework refuses to describe, such as a sparse one.
    pub(crate) fn view(&self, tensor: &Bound<'_, PyAny>) -> Option<HostView> {
        if !self.types.iter().any(|kind| kind.as_ptr() == tensor.get_type_ptr().cast()) {
            return None;
        }
        match &self.exchange {
            Some(Exchange(api)) => {
                api.with_tensor_view_no_sync(tensor.as_borrowed(), |tensor, _| HostView::of(tensor)).ok()?
            }
            None => {
                let described = self.describe.bind(tensor.py()).call1((tensor,)).ok()?;
                let (region, layout) = described.cast::<TensorRef>().ok()?.get().on_host()?;
                HostView::new(region.address, layout.dtype, layout.shape.iter().copied())
            }
        }
    }
}
