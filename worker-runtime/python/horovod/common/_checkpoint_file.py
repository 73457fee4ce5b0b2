"""A checkpoint's parts: a pickle of the values, and then the bytes of each tensor in them."""

import ctypes
import io
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from horovod._roundel import Store
from horovod.common._objects import Pickler
from horovod.common._odometer import Reading

# The owner, the address and the length of some bytes.
Span = tuple[object, int, int]


class Packed(NamedTuple):
    # Built-in values only, since it is stored and outlives every private name.
    description: tuple[Any, ...]
    length: int
    fetch: Callable[[], Span]


class TensorCodec:
    """Keeps a framework's tensors out of the pickle, so that they stream without a copy."""

    def pack(self, value: object) -> Packed | None:
        return None

    def unpack(self, description: tuple[Any, ...], data: bytearray) -> object:
        raise RuntimeError(f"This checkpoint holds {description[0]} tensors. Load it with that framework.")


class Checkpoint(NamedTuple):
    values: dict[str, Any]
    reading: Reading
    ranks: int


class DamagedError(ValueError):
    pass


def _span(data: bytearray) -> Span:
    return data, ctypes.addressof((ctypes.c_char * len(data)).from_buffer(data)), len(data)


class _OutlinePickler(Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, codec: TensorCodec) -> None:
        super().__init__(file, protocol=5)
        self._codec = codec
        # Each value is kept too, so that no other can take its id.
        self.tensors: dict[int, tuple[int, Packed, object]] = {}

    def persistent_id(self, value: object) -> object:
        if (packed := self._codec.pack(value)) is None:
            return None
        return self.tensors.setdefault(id(value), (len(self.tensors) + 1, packed, value))[
            0
        ], packed.description


def outline(values: dict[str, Any], codec: TensorCodec) -> tuple[bytearray, list[Packed]]:
    """The pickle of the values, and the tensors that it refers to."""
    pickler = _OutlinePickler(file := io.BytesIO(), codec)
    pickler.dump(values)
    tensors = [packed for _, packed, _ in pickler.tensors.values()]
    # A pickler may be in a cycle, which would hold the whole snapshot until the next collection.
    pickler.tensors.clear()
    return bytearray(file.getbuffer()), tensors


def write(store: Store, run: str, checkpoint: Checkpoint, codec: TensorCodec) -> None:
    pickled, tensors = outline(checkpoint.values, codec)
    parts = itertools.chain([_span(pickled)], (packed.fetch() for packed in tensors))
    lengths = [len(pickled), *(packed.length for packed in tensors)]
    store.write(run, (*checkpoint.reading, checkpoint.ranks), lengths, parts)


def read(store: Store, run: str, step: int, codec: TensorCodec) -> Checkpoint:
    """Nothing is unpickled before the checksum has been checked."""
    parts: list[bytearray] = []
    tensors: dict[int, object] = {}

    def allocate(length: int) -> Span:
        parts.append(bytearray(length))
        return _span(parts[-1])

    class OutlineUnpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> object:
            index, description = key
            if index not in tensors:
                tensors[index] = codec.unpack(description, parts[index])
            return tensors[index]

    try:
        step, milliseconds, ranks = store.read(run, step, allocate)
    except ValueError as error:
        raise DamagedError(f"The checkpoint of step {step} is damaged: {error}.") from None
    values = OutlineUnpickler(io.BytesIO(parts[0])).load()
    parts.clear()
    tensors.clear()
    return Checkpoint(values, Reading(step, milliseconds), ranks)


def read_furthest(
    store: Store, run: str, steps: list[int], codec: TensorCodec
) -> tuple[Checkpoint | None, list[str]]:
    """The first sound checkpoint of `steps`, and what is wrong with those before it."""
    damage: list[str] = []
    for step in steps:
        try:
            return read(store, run, step, codec), damage
        except DamagedError as error:
            damage.append(str(error))
    return None, damage
