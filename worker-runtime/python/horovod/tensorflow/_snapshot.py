"""Copies of variables in host memory, for elastic states."""

from collections.abc import Sequence
from typing import Any

import numpy
import tensorflow as tf
from horovod.common._calls import Request, wait_for_all
from horovod.common._serialization import HostBytes, PackedTensor, Part, TensorCodec
from horovod.numpy._calls import ArrayCalls


def read(variables: Sequence[Any], session: Any) -> list[Any]:
    """New arrays each time, so a checkpoint can read the last ones meanwhile."""
    if session is not None:
        # What a session returns may share the variable's memory.
        return [numpy.array(value) for value in session.run(list(variables))]
    return [numpy.asarray(tf.convert_to_tensor(each, each.dtype).numpy()) for each in variables]


def write(variables: Sequence[Any], values: Sequence[Any], session: Any) -> None:
    theirs, ours = ([tuple(each.shape) for each in side] for side in (values, variables))
    if theirs != ours:
        raise ValueError(f"The saved state does not fit the model: its shapes are {theirs}, not {ours}.")
    # A variable may adopt the memory of an array, and then change it.
    pairs = [(variable, value.copy()) for variable, value in zip(variables, values, strict=True)]
    if session is None:
        for variable, value in pairs:
            variable.assign(value)
    elif pairs:
        # This adds no node, so it works on a finalised graph.
        session.run(
            [variable.initializer for variable in variables],
            {variable.initializer.inputs[1]: value for variable, value in pairs},
        )


def _bytes_of(array: Any) -> Any:
    return array.reshape(-1).view(numpy.uint8)


def broadcast(values: Sequence[Any]) -> None:
    """Overwrite them with those of rank 0."""
    calls = ArrayCalls()
    started = [
        calls.broadcast_(_bytes_of(value), Request(f"elastic.variable_{index}"), 0).start()
        for index, value in enumerate(values)
    ]
    wait_for_all(each.wait for each in started)


class ArrayCodec(TensorCodec):
    def pack(self, value: object) -> PackedTensor | None:
        if type(value) is not numpy.ndarray or not value.flags.c_contiguous or not value.size:
            return None
        if not (value.dtype.name == "bfloat16" or (value.dtype.kind in "biufc" and value.dtype.isnative)):
            return None
        description = "tensorflow", value.dtype.name, value.shape
        memory = HostBytes(owner=value, address=value.ctypes.data, length=value.nbytes)
        return PackedTensor(description, Part(value.nbytes, lambda: memory))

    def unpack(self, description: tuple[Any, ...], data: bytearray) -> object:
        if description[0] != "tensorflow":
            return super().unpack(description, data)
        return numpy.frombuffer(data, description[1]).reshape(description[2])
