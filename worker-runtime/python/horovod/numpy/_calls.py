"""Hands NumPy arrays to the engine."""

from typing import Any

import numpy
from horovod._roundel import DATA_TYPES, Gathered
from horovod.common._calls import Calls
from horovod.common._dlpack import Described, memory_of
from numpy.typing import NDArray

Array = NDArray[Any]


class ArrayCalls(Calls[Array]):
    def describe(self, contiguous: Array) -> Described:
        # By name, so that the bfloat16 of ml_dtypes works.
        dtype = contiguous.dtype
        if dtype.name not in DATA_TYPES or not dtype.isnative:
            raise ValueError(f"Arrays of type {dtype} are not supported.")
        return contiguous, contiguous.ctypes.data, DATA_TYPES.index(dtype.name), contiguous.shape, None

    def describe_any(self, contiguous: Array) -> Described:
        if (contiguous.dtype.name in DATA_TYPES and contiguous.dtype.isnative) or contiguous.dtype.hasobject:
            return self.describe(contiguous)
        return self.describe(contiguous[..., None].view(numpy.uint8))

    def contiguous(self, tensor: Array) -> Array:
        is_usable = isinstance(tensor, numpy.ndarray) and tensor.flags.c_contiguous and tensor.flags.writeable
        return tensor if is_usable else self.copy(tensor)

    def copy(self, tensor: Array) -> Array:
        return numpy.array(tensor, order="C")

    def overwrite(self, tensor: Array, values: Array) -> None:
        numpy.copyto(tensor, values)

    def is_plain_float32(self, tensor: Array) -> bool:
        return isinstance(tensor, numpy.ndarray) and tensor.dtype == numpy.float32

    def wrap(self, like: Array, gathered: Gathered) -> Array:
        return numpy.ndarray((sum(gathered.rows), *like.shape[1:]), like.dtype, memory_of(gathered))

    def counts(self, rows: list[int], splits: object) -> Array:
        return numpy.array(rows, numpy.int32)
