"""Tensors on their way into a checkpoint and out of one, and what a framework must say about its own."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from horovod.common._value_kinds import BUILT_IN_KINDS, Kind

# safetensors' names for the types that it has.
STORED_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_COMPLEX_PARTS = {"complex32": "F16", "complex64": "F32", "complex128": "F64"}

# The tags of tensors in a manifest.
ARRAY, TORCH_TENSOR = "array", "tensor"


class Region(NamedTuple):
    """A block of a tensor's elements."""

    start: Sequence[int]
    shape: Sequence[int]


@dataclass(frozen=True)
class HostBytes:
    """Contiguous bytes in host memory, which `owner` keeps alive."""

    owner: object
    address: int
    length: int


@dataclass(frozen=True)
class PackedTensor:
    # One of safetensors' names.
    dtype: str
    shape: Sequence[int]
    # Gives the elements in row-major order. Called only in their turn, since it may copy from a GPU.
    fetch: Callable[[], bytes | HostBytes]
    # The elements that `fetch` gives, unless that is all of them.
    shard: Region | None = None


class Writer(Enum):
    """Which rank writes a tensor, if the state is sharded."""

    RANK_0 = auto()
    THIS_RANK = auto()
    ANOTHER_RANK = auto()


class Packed(NamedTuple):
    tag: str
    # What the manifest says of the tensor besides its type and shape. Only what JSON has.
    details: dict[str, Any]
    tensor: PackedTensor
    writer: Writer = Writer.RANK_0


def pack_elements(
    tag: str, dtype: str, element_bytes: int, shape: Sequence[int], fetch: Callable[[], HostBytes]
) -> Packed:
    """An element of a type that safetensors lacks is split along a further dimension."""
    if dtype in STORED_DTYPES:
        return Packed(tag, {}, PackedTensor(STORED_DTYPES[dtype], shape, fetch))
    stored, count = (_COMPLEX_PARTS[dtype], 2) if dtype in _COMPLEX_PARTS else ("U8", element_bytes)
    return Packed(tag, {"dtype": dtype}, PackedTensor(stored, [*shape, count], fetch))


class LoadedTensor(NamedTuple):
    name: str
    # The framework's name for it.
    dtype: str
    shape: Sequence[int]
    data: bytearray
    # How to permute the dimensions of `shape`. Format 1 has elements in the order of their memory.
    axes: Sequence[int] | None = None


class TensorCodec:
    """Knows a framework's tensors, so that they stream without a copy, and its other ordinary values.

    This one knows NumPy's, and loads every framework's tensors as arrays.
    """

    # The entries of an exported commit that `load_checkpoint` leaves out.
    private_names = (
        "torch.structure",
        "elastic.ranks",
        "tensorflow.changes",
        "tensorflow.passes",
        "trainer.ranks",
    )

    def kinds(self) -> list[Kind]:
        if "numpy" not in sys.modules:
            return BUILT_IN_KINDS
        from horovod.common import _numpy_kinds

        return [*BUILT_IN_KINDS, *_numpy_kinds.KINDS]

    def pack(self, value: Any) -> Packed | None:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) is not numpy.ndarray:
            return None
        from horovod.common._numpy_kinds import dtype_name

        if (dtype := dtype_name(value.dtype)) is None:
            return None

        def fetch() -> HostBytes:
            ordered = numpy.ascontiguousarray(value)
            return HostBytes(owner=ordered, address=ordered.ctypes.data, length=ordered.nbytes)

        packed = pack_elements(ARRAY, dtype, value.itemsize, value.shape, fetch)
        if value.flags.f_contiguous and not value.flags.c_contiguous:
            packed.details["order"] = "F"
        return packed

    def region(self, name: str, shape: Sequence[int]) -> Region | None:
        """The block of a stored tensor that `unpack` is to be given, unless that is all of it."""
        return None

    def unpack(self, tag: str, tensor: LoadedTensor, details: dict[str, Any]) -> Any:
        import numpy
        from horovod.common._numpy_kinds import dtype_of

        array = numpy.frombuffer(tensor.data, dtype_of(tensor.dtype)).reshape(tensor.shape)
        if tensor.axes is not None:
            return array.transpose(tensor.axes)
        return numpy.asfortranarray(array) if details.get("order") == "F" else array

    def harmless_global(self, module: str, name: str) -> Any:
        """What a pickle of format 1 gets for this name without the user's permission, or else None."""
        return None
