"""Reads where a DLPack tensor's memory is."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Protocol

from horovod._roundel import DATA_TYPES, Gathered

# The owner, the address, an index into DATA_TYPES, the shape, and for a GPU tensor its device and stream.
Described = tuple[object, int, int, Sequence[int], tuple[int, int] | None]

_CPU, _CUDA, _PINNED = 1, 2, 3
# DLPack calls the default stream 1, and CUDA's driver calls it 0.
_DEFAULT_STREAM_IN_DLPACK, _DEFAULT_STREAM = 1, 0
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
# These export writable memory all the same, and cache or share its values. Others refuse a read-only export.
_IMMUTABLE = {"jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow"}


class Tensor(Protocol):
    def __dlpack__(self, *, stream: int | None = None) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe(tensor: Tensor) -> Described:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"Expected a tensor with __dlpack__, not {type(tensor).__name__}.")
    kind, _ = tensor.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _PINNED):
        raise ValueError(f"Tensors of DLPack device type {int(kind)} are not supported.")
    return describe_capsule(tensor.__dlpack__(stream=_DEFAULT_STREAM_IN_DLPACK if kind == _CUDA else None))


def describe_writable(tensor: Tensor) -> Described:
    """For a call that works in place."""
    framework = type(tensor).__module__.partition(".")[0]
    if framework in _IMMUTABLE:
        raise TypeError(
            f"{_IMMUTABLE[framework]} arrays never change, so no call can work on one in place. "
            "Use allgather, or copy it into an array of CuPy, NumPy or PyTorch."
        )
    return describe(tensor)


def describe_capsule(capsule: object) -> Described:
    """The capsule is never marked as consumed, so it frees the tensor when the engine lets go of it."""
    view = _capsule_pointer(capsule, b"dltensor").contents
    family = _TYPE_CODES.get(view.code, f"code {view.code} with bits ")
    # MXNet is older than the code for booleans.
    dtype = "bool" if family == "bool" or (family, view.bits) == ("uint", 1) else f"{family}{view.bits}"
    if dtype not in DATA_TYPES or view.lanes != 1:
        raise ValueError(f"Tensors of type {dtype} are not supported.")
    shape = [view.shape[axis] for axis in range(view.ndim)]
    if view.strides and math.prod(shape) > 0:
        for axis, extent in enumerate(shape):
            if extent > 1 and view.strides[axis] != math.prod(shape[axis + 1 :]):
                raise ValueError("The tensor must be contiguous.")
    place = (view.device_id, _DEFAULT_STREAM) if view.device_type == _CUDA else None
    return capsule, (view.data or 0) + view.byte_offset, DATA_TYPES.index(dtype), shape, place


def memory_of(gathered: Gathered) -> Any:
    """A buffer over a result in host memory, which keeps that alive."""
    memory: Any = (ctypes.c_char * gathered.length).from_address(gathered.address)
    memory.owner = gathered
    return memory
