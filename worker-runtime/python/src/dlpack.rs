//! Imports the tensors of any framework through DLPack.

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
use dlpark::python::{ImportedDlpack, dlpack_device, from_dlpack};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use roundel_collectives::DataType;
use roundel_engine::Layout;

use crate::tensor::{Access, GpuStream, TensorRef};

/// CUDA's default stream, as DLPack and as the driver number it.
const DEFAULT_STREAM_IN_DLPACK: usize = 1;
const DEFAULT_STREAM: usize = 0;

/// Holds an imported tensor as a Python object. A framework's deleter may take the GIL, so it must
/// not run on an engine thread, and the last reference to a Python object is dropped under the GIL.
#[pyclass(frozen, module = "horovod._roundel")]
struct Imported(ImportedDlpack);

/// Borrows the memory of an object that has `__dlpack__`, or consumes a DLPack capsule.
///
/// A GPU tensor is ready on the default stream. For a capsule, the caller must have seen to that.
#[pyfunction]
pub(crate) fn import_dlpack(source: &Bound<'_, PyAny>) -> PyResult<TensorRef> {
    let capsule = if source.is_instance_of::<PyCapsule>() { source.clone() } else { export(source)? };
    let imported = Bound::new(source.py(), Imported(from_dlpack(capsule.as_borrowed(), None, None)?))?;
    let managed = &imported.get().0;
    let view = managed.validate().map_err(|error| PyValueError::new_err(error.to_string()))?;

    if !is_contiguous(view.shape(), view.strides()) {
        return Err(PyValueError::new_err("The tensor must be contiguous."));
    }
    // `validate` has refused negative extents.
    let shape = view.shape().iter().map(|extent| *extent as usize).collect();
    let layout = Layout { dtype: data_type(view.dtype())?, shape };
    let stream = if is_on_gpu(view.device().device_type)? {
        Some(GpuStream { device: view.device().device_id.try_into()?, handle: DEFAULT_STREAM })
    } else {
        None
    };
    // Writing to a copy would leave the script's tensor as it was.
    let is_read_only = managed.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
    let access = if is_read_only { Access::ReadOnly } else { Access::Writable };
    let address = view.data_ptr() as usize + view.byte_offset() as usize;
    TensorRef::new(imported.into_any().unbind(), address, layout, stream, access)
}

/// Asks for a versioned capsule, which says whether the tensor is read-only. A framework older than
/// DLPack 1.0 refuses the argument `max_version`, and is then asked for an unversioned one.
fn export<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = tensor.py();
    if !tensor.hasattr("__dlpack__")? {
        let kind = tensor.get_type().name()?;
        return Err(PyTypeError::new_err(format!("Expected a tensor with __dlpack__, not {kind}.")));
    }
    let arguments = PyDict::new(py);
    if is_on_gpu(dlpack_device(tensor.as_borrowed())?.device_type)? {
        arguments.set_item("stream", DEFAULT_STREAM_IN_DLPACK)?;
    }
    arguments.set_item("max_version", (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION))?;
    match tensor.call_method("__dlpack__", (), Some(&arguments)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            arguments.del_item("max_version")?;
            tensor.call_method("__dlpack__", (), Some(&arguments))
        }
        result => result,
    }
}

fn is_on_gpu(device: DLDeviceType) -> PyResult<bool> {
    match device {
        DLDeviceType::CUDA => Ok(true),
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Ok(false),
        DLDeviceType(other) => {
            Err(PyValueError::new_err(format!("Tensors of DLPack device type {other} are not supported.")))
        }
    }
}

/// Unlike `dlpark`'s own check, this lets an axis of extent 1 have any stride, as frameworks do.
pub(crate) fn is_contiguous(shape: &[i64], strides: Option<&[i64]>) -> bool {
    let Some(strides) = strides.filter(|_| !shape.contains(&0)) else { return true };
    let mut expected = 1;
    for (&extent, &stride) in shape.iter().zip(strides).rev() {
        if extent > 1 && stride != expected {
            return false;
        }
        expected = expected.saturating_mul(extent);
    }
    true
}

pub(crate) fn data_type(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<DataType> {
    Ok(match (code, bits, lanes) {
        // MXNet is older than the code for booleans, and calls them integers of one bit.
        (DLDataTypeCode::BOOL, 8, 1) | (DLDataTypeCode::UINT, 1, 1) => DataType::Bool,
        (DLDataTypeCode::UINT, 8, 1) => DataType::Uint8,
        (DLDataTypeCode::UINT, 16, 1) => DataType::Uint16,
        (DLDataTypeCode::INT, 8, 1) => DataType::Int8,
        (DLDataTypeCode::INT, 16, 1) => DataType::Int16,
        (DLDataTypeCode::INT, 32, 1) => DataType::Int32,
        (DLDataTypeCode::INT, 64, 1) => DataType::Int64,
        (DLDataTypeCode::FLOAT, 16, 1) => DataType::Float16,
        (DLDataTypeCode::FLOAT, 32, 1) => DataType::Float32,
        (DLDataTypeCode::FLOAT, 64, 1) => DataType::Float64,
        (DLDataTypeCode::BFLOAT, 16, 1) => DataType::Bfloat16,
        _ => {
            let family = match code {
                DLDataTypeCode::INT => "int".into(),
                DLDataTypeCode::UINT => "uint".into(),
                DLDataTypeCode::FLOAT => "float".into(),
                DLDataTypeCode::COMPLEX => "complex".into(),
                DLDataTypeCode(other) => format!("code {other} with bits "),
            };
            let vector = if lanes == 1 { String::new() } else { format!("x{lanes}") };
            return Err(PyValueError::new_err(format!(
                "Tensors of type {family}{bits}{vector} are not supported."
            )));
        }
    })
}
