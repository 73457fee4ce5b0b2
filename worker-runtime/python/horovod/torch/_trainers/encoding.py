"""Lays values out as bytes in memory: a pickle, and after it the tensors that it refers to.

Only a job's own processes read these, so this is no stored format.
"""

import io
import pickle
import struct
from typing import Any

import torch
from horovod.common._objects import Pickler
from horovod.torch._objects import is_plain_tensor

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _view(memory: memoryview, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Each has a storage of its own, so that a deep copy copies no more than the tensor."""
    if (count := torch.Size(shape).numel()) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)


def _stored_tensor(*place: object) -> None:
    """Stands for a tensor in the pickle."""


class Encoded(Pickler):  # type: ignore[misc]
    """It refers to the live tensors, so write it before they change."""

    def __init__(self, values: object) -> None:
        super().__init__(file := io.BytesIO(), protocol=5)
        self._tensors: list[tuple[int, torch.Tensor]] = []
        self._tensor_bytes = 0
        self.dump(values)
        self.clear_memo()
        self._pickle = file.getvalue()
        self._tensors_at = _aligned(_LENGTH.size + len(self._pickle))
        self.length = self._tensors_at + self._tensor_bytes

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_plain_tensor(value):
            return super().reducer_override(value) if hasattr(Pickler, "reducer_override") else NotImplemented
        offset = self._tensor_bytes
        self._tensors.append((offset, value.detach()))
        self._tensor_bytes += _aligned(value.nbytes)
        return _stored_tensor, (offset, value.dtype, tuple(value.shape))

    def write(self, memory: memoryview) -> None:
        _LENGTH.pack_into(memory, 0, len(self._pickle))
        memory[_LENGTH.size : _LENGTH.size + len(self._pickle)] = self._pickle
        for offset, tensor in self._tensors:
            _view(memory, self._tensors_at + offset, tensor.dtype, tensor.shape).copy_(tensor)

    def to_bytes(self) -> bytearray:
        self.write(memoryview(result := bytearray(self.length)))
        return result


def decode(memory: memoryview) -> Any:
    """The tensors are on the CPU, and are views of `memory`."""
    (length,) = _LENGTH.unpack_from(memory)
    tensors_at = _aligned(_LENGTH.size + length)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _stored_tensor.__name__):
                return lambda offset, dtype, shape: _view(memory, tensors_at + offset, dtype, shape)
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(memory[_LENGTH.size : _LENGTH.size + length])).load()
