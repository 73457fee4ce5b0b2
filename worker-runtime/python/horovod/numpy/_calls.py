"""Hands NumPy arrays to the engine."""

from collections.abc import Callable
from typing import Any

import numpy
from horovod._roundel import DATA_TYPES, TensorRef
from horovod.common._calls import FrameworkCalls
from numpy.typing import NDArray

Array = NDArray[Any]


class ArrayCalls(FrameworkCalls[Array]):
    allocates_on_any_thread = True

    def describe(self, contiguous: Array) -> TensorRef:
        # Types are looked up by name, so that the bfloat16 of ml_dtypes works.
        dtype = contiguous.dtype
        if dtype.name not in DATA_TYPES or not dtype.isnative:
            raise ValueError(f"Arrays of type {dtype} are not supported.")
        return TensorRef(contiguous, contiguous.ctypes.data, DATA_TYPES[dtype.name], contiguous.shape)

    def describe_any(self, contiguous: Array) -> TensorRef:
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

    def is_host_float32(self, tensor: Array) -> bool:
        return isinstance(tensor, numpy.ndarray) and tensor.dtype == numpy.float32

    def allocator(self, like: Array) -> Callable[[tuple[int, ...]], Array]:
        return lambda shape: numpy.empty(shape, like.dtype)

    def counts(self, rows: list[int], splits: object) -> Array:
        return numpy.array(rows, numpy.int32)
