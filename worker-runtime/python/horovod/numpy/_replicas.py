"""Replicas that are arrays."""

import functools
from typing import Any

import numpy
from horovod._roundel import ReplicaKind, checksum
from horovod.common._objects import broadcast_object
from horovod.common._replicas import Distance, Replicas, Weight
from horovod.numpy._calls import Array, ArrayCalls

_BFLOAT16_EPSILON = 2.0**-7


def can_be_replica(value: object) -> bool:
    """A long double is left out, since its padding holds any bytes."""
    if not isinstance(value, numpy.ndarray) or not value.size:
        return False
    return value.dtype.char in "efdFD" or value.dtype.name == "bfloat16"


class ArrayReplicas(Replicas):
    def _checksum(self, value: Array) -> int:
        return checksum(ArrayCalls().describe(self._flat(value, value).view(numpy.uint8)))

    def _broadcast(self, value: Any, root: int) -> Any:
        return broadcast_object(value, root, "elastic.replicas.value")

    def _flat(self, value: Array, like: Array) -> Array:
        flat = numpy.ascontiguousarray(value).reshape(-1)
        return flat.view(flat.real.dtype)

    def _bits(self, flat: Array) -> Array:
        return flat.view(f"u{flat.itemsize}")

    def _epsilon(self, flat: Array) -> float:
        return _BFLOAT16_EPSILON if flat.dtype.name == "bfloat16" else float(numpy.finfo(flat.dtype).eps)

    def distance(self, key: str, root: int) -> Distance:
        # A flipped bit may have made any number.
        with numpy.errstate(all="ignore"):
            return super().distance(key, root)


class RegisteredReplicas(ArrayReplicas):
    """Those that the script has named to its `NumpyState`."""

    def __init__(self, arrays: list[tuple[str, Array]]) -> None:
        self._arrays = arrays

    def _find_weights(self) -> dict[str, Weight]:
        distinct = {id(array): (path, array) for path, array in self._arrays}
        return {
            path: Weight(path, ReplicaKind.TRAINED, array, functools.partial(numpy.copyto, array))
            for path, array in distinct.values()
        }

    def advice(self) -> str:
        return "Compute each update only from values that hvd.allreduce has made equal."
