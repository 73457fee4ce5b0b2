"""Turns a state's values into JSON and named tensors, for a checkpoint of format 2.

A JSON object whose first key begins with `$` stands for a value that JSON lacks, and that key is its tag.
All values that are not ordinary go into one pickle, in which they can share what they refer to.
"""

import array
import io
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from horovod.common._objects import Pickler
from horovod.common._serialization import PackedTensor, TensorCodec, Writer

# What lies deeper is pickled.
MAX_DEPTH = 64
# The names of two tensors of bytes. No keyword of a state can have them.
PICKLE, LONG_STATE = "roundel.pickle", "roundel.state"

# Longer values become tensors. They would make the manifest hard to read, and be written at every save.
_MAX_INLINE_NUMBERS = 256
_MAX_INLINE_CHARACTERS = 1024
_MAX_INLINE_BYTES = 64
_MAX_INLINE_STATE = 16 << 20

# Python reuses these freely, so that two values are one says nothing.
_IMMUTABLE = tuple, frozenset


class Serialized(NamedTuple):
    state: str
    tensors: list[tuple[str, PackedTensor]]


def serialize(values: dict[str, Any], codec: TensorCodec, only_shards: bool = False) -> Serialized:
    """`only_shards` leaves out the tensors that rank 0 writes for all."""
    findings = _Findings()
    # Only the end of a pass shows which values need a number or a pickle where they are first met.
    while True:
        known = findings.count()
        encoder = _Encoder(codec, findings)
        state = encoder.encode_state(values)
        if findings.count() == known:
            break
    text = _to_json(state)
    if len(text) > _MAX_INLINE_STATE:
        text = json.dumps({"$json": encoder.add_bytes(LONG_STATE, text.encode())})
    wanted = {Writer.THIS_RANK} if only_shards else {Writer.THIS_RANK, Writer.RANK_0}
    own = (name for name in encoder.tensors if encoder.writers.get(name, Writer.RANK_0) in wanted)
    return Serialized(text, [(name, encoder.tensors[name]) for name in own])


def _to_json(state: dict[str, Any]) -> str:
    """Each of the state's values gets a line."""
    lines = (f" {json.dumps(name)}: {json.dumps(node, allow_nan=False)}" for name, node in state.items())
    return "{\n" + ",\n".join(lines) + "\n}"


@dataclass
class _Findings:
    """Ordinary values by their ids. The values are kept, so that no others can take those."""

    # They occur twice.
    shared: dict[int, object] = field(default_factory=dict)
    # They hold themselves, or a pickled value holds them too.
    entangled: dict[int, object] = field(default_factory=dict)

    def count(self) -> int:
        return len(self.shared) + len(self.entangled)


class _Encoder:
    def __init__(self, codec: TensorCodec, findings: _Findings) -> None:
        self._codec, self._findings = codec, findings
        self._kinds = {each: kind for kind in codec.kinds() for each in kind.types}
        self.tensors: dict[str, PackedTensor] = {}
        self.writers: dict[str, Writer] = {}
        # These three go by id, so `_alive` keeps their values.
        self._references: dict[int, Any] = {}
        self._containers: set[int] = set()
        self._unfinished: set[int] = set()
        self._alive: list[object] = []
        self._numbers = itertools.count()
        self._pickled: list[object] = []

    def encode_state(self, values: dict[str, Any]) -> dict[str, Any]:
        state = self._encode_dict(values, "", 0)
        if self._pickled:
            _TensorPickler(file := io.BytesIO(), self._refer_from_pickle).dump(self._pickled)
            self.add_bytes(PICKLE, file.getvalue())
        return state

    def add_bytes(self, name: str, data: bytes, dtype: str = "U8", element_bytes: int = 1) -> str:
        self.tensors[name] = PackedTensor(dtype, [len(data) // element_bytes], lambda: data)
        return name

    def _free_name(self, path: str) -> str:
        """Two paths may read alike, as those of the keys 0 and "0" do."""
        name = path.encode(errors="backslashreplace").decode()
        while name in self.tensors or name in (PICKLE, LONG_STATE, "__metadata__"):
            name += f"#{len(self.tensors)}"
        return name

    def _encode(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() <= 64 else {"$int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is str:
            if len(value) <= _MAX_INLINE_CHARACTERS:
                return value
            return {"$text": self.add_bytes(self._free_name(path), value.encode(errors="surrogatepass"))}
        if kind is bytes:
            if len(value) <= _MAX_INLINE_BYTES:
                return {"$hex": value.hex()}
            return {"$bytes": self.add_bytes(self._free_name(path), value)}
        if id(value) in self._references:
            return self._references[id(value)]
        if kind is not dict and kind is not list and (node := self._encode_tensor(value, path)):
            return node
        is_ordinary = kind is dict or kind is list or kind in self._kinds
        if not is_ordinary or depth > MAX_DEPTH or id(value) in self._findings.entangled:
            return self._pickle(value)
        if kind in _IMMUTABLE:
            return self._encode_content(value, path, depth + 1)
        return self._encode_container(value, path, depth + 1)

    def _encode_container(self, value: Any, path: str, depth: int) -> Any:
        if id(value) in self._containers:
            is_cycle = id(value) in self._unfinished
            (self._findings.entangled if is_cycle else self._findings.shared)[id(value)] = value
            return None
        self._alive.append(value)
        self._containers.add(id(value))
        self._unfinished.add(id(value))
        node = self._encode_content(value, path, depth)
        self._unfinished.remove(id(value))
        if id(value) not in self._findings.shared:
            return node
        return self._remember(value, {"$shared": next(self._numbers)}) | {"value": node}

    def _encode_content(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is dict:
            return self._encode_dict(value, f"{path}.", depth)
        if type(value) is list:
            return self._encode_list(value, path, depth)
        kind = self._kinds[type(value)]
        if (pieces := kind.take_apart(value)) is None:
            return self._pickle(value)
        content, details = pieces
        node = {f"${kind.tag}": self._encode(content, path, depth)}
        return node | {name: self._encode(each, f"{path}.{name}", depth) for name, each in details.items()}

    def _encode_dict(self, value: dict[Any, Any], prefix: str, depth: int) -> dict[str, Any]:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self._encode(each, prefix + key, depth) for key, each in value.items()}
        pairs = []
        for index, (key, each) in enumerate(value.items()):
            path = f"{prefix}{key if isinstance(key, str | int) else index}"
            pairs.append([self._encode(key, f"{path}.key", depth), self._encode(each, path, depth)])
        return {"$dict": pairs}

    def _encode_list(self, value: list[Any], path: str, depth: int) -> Any:
        if len(value) > _MAX_INLINE_NUMBERS:
            kinds = set(map(type, value))
            if kinds == {float} or (kinds == {int} and min(value) >= -(2**63) and max(value) < 2**63):
                code, dtype = ("d", "F64") if kinds == {float} else ("q", "I64")
                data = array.array(code, value).tobytes()
                return {"$numbers": self.add_bytes(self._free_name(path), data, dtype, 8)}
        return [self._encode(each, f"{path}.{index}", depth) for index, each in enumerate(value)]

    def _encode_tensor(self, value: object, path: str) -> dict[str, Any] | None:
        if (packed := self._codec.pack(value)) is None:
            return None
        self.tensors[name := self._free_name(path)] = packed.tensor
        self.writers[name] = packed.writer
        return self._remember(value, {f"${packed.tag}": name, **packed.details})

    def _pickle(self, value: object) -> dict[str, Any]:
        self._pickled.append(value)
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        return self._remember(value, {"$pickled": len(self._pickled) - 1, "type": kind})

    def _remember(self, value: object, node: dict[str, Any]) -> dict[str, Any]:
        self._alive.append(value)
        self._references[id(value)] = node
        return node

    def _refer_from_pickle(self, value: object) -> str | None:
        node = self._references.get(id(value))
        if node is not None and "$pickled" in node:
            return None
        if id(value) in self._containers:
            self._findings.entangled[id(value)] = value
            return None
        node = node or self._encode_tensor(value, f"{PICKLE}.{len(self.tensors)}")
        return json.dumps(node) if node else None


class _TensorPickler(Pickler):  # type: ignore[misc]
    """Keeps tensors out of the pickle."""

    def __init__(self, file: io.BytesIO, refer: Callable[[object], str | None]) -> None:
        super().__init__(file, protocol=5)
        self._refer: Callable[[object], str | None] | None = refer

    def persistent_id(self, value: object) -> str | None:
        return self._refer(value) if self._refer else None

    def dump(self, value: object) -> None:
        try:
            super().dump(value)
        finally:
            # A pickler may be in a cycle, which would hold the whole snapshot until the next collection.
            self._refer = None
            self.clear_memo()
