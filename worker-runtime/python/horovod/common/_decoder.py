"""Turns a checkpoint back into values. `_encoder` says how format 2 holds them."""

import array
import importlib
import io
import json
import pickle
from collections.abc import Callable
from typing import Any

from horovod._roundel import StoredCheckpoint
from horovod.common import _format_1
from horovod.common._encoder import MAX_DEPTH, PICKLE
from horovod.common._serialization import ARRAY, STORED_DTYPES, TORCH_TENSOR, LoadedTensor, TensorCodec
from horovod.common._value_kinds import Kind

_DTYPES = {stored: name for name, stored in STORED_DTYPES.items()}
# A level of values takes up to two of these: a shared value's number, and the value.
_MAX_NODE_DEPTH = 2 * MAX_DEPTH + 8


def deserialize(checkpoint: StoredCheckpoint, codec: TensorCodec) -> dict[str, Any]:
    """Empties `checkpoint`, so that the host's copy of a tensor that has gone to a GPU is freed."""
    if checkpoint.state is None:
        return _format_1.deserialize(checkpoint, codec)
    try:
        values = _Decoder(checkpoint, codec).decode_state(checkpoint.state)
    except _ForeignError as error:
        raise error.args[0] from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The checkpoint's values cannot be read: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(values, dict):
        raise ValueError("The checkpoint's values cannot be read: they have no names.")
    return values


class _ForeignError(Exception):
    """Carries an error that needs no other words, such as one from the script's own classes."""


class _Decoder:
    def __init__(self, checkpoint: StoredCheckpoint, codec: TensorCodec) -> None:
        self._codec, self._allows_pickle = codec, checkpoint.allows_pickle
        # Each is taken once, so that no manifest can multiply them.
        self._unread = {name: (dtype, shape, data) for name, dtype, shape, data in checkpoint.tensors}
        checkpoint.tensors.clear()
        self._kinds: dict[str, Kind] = {}
        self._tensors: dict[str, Any] = {}
        self._shared: dict[int, Any] = {}
        self._pickled: list[Any] | None = None

    def decode_state(self, text: str) -> Any:
        state = json.loads(text)
        if isinstance(state, dict) and "$json" in state:
            state = json.loads(self._take_bytes(state["$json"]))
        return self._decode(state, 0)

    def _take_bytes(self, name: str) -> bytearray:
        return self._unread.pop(name)[2]

    def _decode(self, node: Any, depth: int) -> Any:
        if depth > _MAX_NODE_DEPTH:
            raise ValueError(f"they are nested more than {MAX_DEPTH} deep")
        if isinstance(node, list):
            return [self._decode(each, depth + 1) for each in node]
        if not isinstance(node, dict):
            return node
        if not (key := next(iter(node), "")).startswith("$"):
            return {name: self._decode(each, depth + 1) for name, each in node.items()}
        details = dict(node)
        return self._decode_tagged(key[1:], details.pop(key), details, depth + 1)

    def _decode_tagged(self, tag: str, content: Any, details: dict[str, Any], depth: int) -> Any:
        match tag:
            case "int":
                return int(content, 16)
            case "float":
                return float(content)
            case "hex":
                return bytes.fromhex(content)
            case "bytes":
                return bytes(self._take_bytes(content))
            case "text":
                return self._take_bytes(content).decode(errors="surrogatepass")
            case "numbers":
                dtype, _, data = self._unread.pop(content)
                return array.array({"F64": "d", "I64": "q"}[dtype], data).tolist()
            case "dict":
                return {self._decode(key, depth): self._decode(each, depth) for key, each in content}
            case "shared":
                if "value" in details:
                    self._shared[content] = self._decode(details["value"], depth)
                return self._shared[content]
            case "pickled":
                return self._load_pickle(details["type"])[content]
            case _ if tag in (ARRAY, TORCH_TENSOR):
                return self._load_tensor(tag, content, details)
        kind, content = self._kind(tag), self._decode(content, depth)
        if not isinstance(content, kind.content):
            raise TypeError(f"a {tag} cannot be made of a {type(content).__name__}")
        return kind.put_together(
            content, **{name: self._decode(each, depth) for name, each in details.items()}
        )

    def _kind(self, tag: str) -> Kind:
        if tag not in self._kinds:
            if tag.startswith("numpy."):
                importlib.import_module("numpy")
            self._kinds = {kind.tag: kind for kind in self._codec.kinds()}
        if tag not in self._kinds:
            message = (
                f"The checkpoint holds a {tag}. It needs the framework that saved it, or a newer Roundel."
            )
            raise _ForeignError(ValueError(message))
        return self._kinds[tag]

    def _load_tensor(self, tag: str, name: str, details: dict[str, Any]) -> Any:
        if name not in self._tensors:
            stored, shape, data = self._unread.pop(name)
            dtype, shape = (details["dtype"], shape[:-1]) if "dtype" in details else (_DTYPES[stored], shape)
            self._tensors[name] = self._codec.unpack(tag, LoadedTensor(name, dtype, shape, data), details)
        return self._tensors[name]

    def _load_pickle(self, kind: str) -> list[Any]:
        if not self._allows_pickle:
            raise _ForeignError(_format_1.pickle_refusal(kind))
        if self._pickled is None:
            data = self._take_bytes(PICKLE)
            try:
                self._pickled = _TensorUnpickler(data, lambda node: self._decode(json.loads(node), 0)).load()
            except Exception as error:
                raise _ForeignError(error) from error
        return self._pickled


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, data: bytearray, load_tensor: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._load_tensor = load_tensor

    def persistent_load(self, node: Any) -> Any:
        return self._load_tensor(node)
