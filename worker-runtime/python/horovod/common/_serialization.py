"""A checkpoint's parts: a pickle of the values, and then the bytes of each tensor in them."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from horovod.common._objects import Pickler

# Stored pickles name classes as they were called then.
_RENAMED_CLASSES = {("horovod.torch.elastic._snapshot", "Parked"): "OffloadedTensor"}


@dataclass(frozen=True)
class HostBytes:
    """Contiguous bytes in host memory, which `owner` keeps alive."""

    owner: object
    address: int
    length: int


@dataclass(frozen=True)
class Part:
    length: int
    # Called only when the part's turn has come, since it may copy from a GPU.
    fetch: Callable[[], bytes | HostBytes]


class PackedTensor(NamedTuple):
    # Built-in values only, since it is stored and outlives every private name.
    description: tuple[Any, ...]
    part: Part


class TensorCodec:
    """Keeps a framework's tensors out of the pickle, so that they stream without a copy."""

    def pack(self, value: object) -> PackedTensor | None:
        return None

    def unpack(self, description: tuple[Any, ...], data: bytearray) -> object:
        raise RuntimeError(f"This checkpoint holds {description[0]} tensors. Load it with that framework.")


class _TensorPickler(Pickler):  # type: ignore[misc]
    """Refers to each tensor by the index of its part, and its description."""

    def __init__(self, file: io.BytesIO, codec: TensorCodec) -> None:
        super().__init__(file, protocol=5)
        self._codec = codec
        # By the tensor's id. The tensor is kept too, so that no other can take that id.
        self.tensors: dict[int, tuple[int, Part, object]] = {}

    def persistent_id(self, value: object) -> object:
        if (packed := self._codec.pack(value)) is None:
            return None
        index, _, _ = self.tensors.setdefault(id(value), (len(self.tensors) + 1, packed.part, value))
        return index, packed.description


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, parts: list[bytearray], codec: TensorCodec) -> None:
        super().__init__(io.BytesIO(parts[0]))
        self._parts, self._codec = parts, codec
        self.tensors: dict[int, object] = {}

    def persistent_load(self, key: Any) -> object:
        index, description = key
        if index not in self.tensors:
            self.tensors[index] = self._codec.unpack(description, self._parts[index])
        return self.tensors[index]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, _RENAMED_CLASSES.get((module, name), name))


def serialize(values: dict[str, Any], codec: TensorCodec) -> list[Part]:
    pickler = _TensorPickler(file := io.BytesIO(), codec)
    pickler.dump(values)
    tensors = [part for _, part, _ in pickler.tensors.values()]
    # A pickler may be in a cycle, which would hold the whole snapshot until the next collection.
    pickler.tensors.clear()
    pickled = file.getvalue()
    return [Part(len(pickled), lambda: pickled), *tensors]


def deserialize(parts: list[bytearray], codec: TensorCodec) -> dict[str, Any]:
    """Empties `parts`, so that the host's copy of a tensor that has gone to a GPU is freed."""
    unpickler = _TensorUnpickler(parts, codec)
    values: dict[str, Any] = unpickler.load()
    parts.clear()
    unpickler.tensors.clear()
    return values
