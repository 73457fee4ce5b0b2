"""The values in a checkpoint of format 1: a pickle, which refers to tensors in the parts after it."""

import io
import pickle
import re
import sys
from typing import Any

from horovod._roundel import StoredCheckpoint
from horovod.common._serialization import ARRAY, TORCH_TENSOR, LoadedTensor, TensorCodec

# Stored pickles name classes as they were called then.
_RENAMED_CLASSES = {("horovod.torch.elastic._snapshot", "Parked"): "OffloadedTensor"}

# These run no code that a pickle could choose.
_HARMLESS = {
    "argparse": {"Namespace"},
    "builtins": {"complex", "dict", "float", "int", "list", "range", "set", "str"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "timedelta", "timezone"},
    "numpy.core.multiarray": {"scalar"},
    "numpy.core.numeric": {"_frombuffer"},
    "numpy.random._mt19937": {"MT19937"},
    "numpy.random._pcg64": {"PCG64", "PCG64DXSM"},
    "numpy.random._philox": {"Philox"},
    "numpy.random._pickle": {"__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"},
    "numpy.random._sfc64": {"SFC64"},
    "numpy.random.bit_generator": {"SeedSequence", "__pyx_unpickle_SeedSequence"},
    "pathlib": {"PosixPath"},
    "random": {"Random"},
    "types": {"SimpleNamespace"},
}


def pickle_refusal(kind: str) -> ValueError:
    return ValueError(
        f"The checkpoint holds a pickled {kind}, and loading a pickle can run any code. If you trust whoever "
        "can write to its folder, set ROUNDEL_ALLOW_PICKLE=1, or pass allow_pickle=True to load_checkpoint."
    )


def deserialize(checkpoint: StoredCheckpoint, codec: TensorCodec) -> dict[str, Any]:
    """Empties `checkpoint`."""
    parts = [data for *_, data in checkpoint.tensors]
    checkpoint.tensors.clear()
    unpickler = (_Unpickler if checkpoint.allows_pickle else _RestrictedUnpickler)(parts, codec)
    values: dict[str, Any] = unpickler.load()
    # An unpickler may be in a cycle.
    parts.clear()
    unpickler.tensors.clear()
    return values


class _Unpickler(pickle._Unpickler):
    """The one that is written in Python, since only that lets a subclass check an instruction."""

    def __init__(self, parts: list[bytearray], codec: TensorCodec) -> None:
        super().__init__(io.BytesIO(parts[0]))
        self._parts, self._codec = parts, codec
        self.tensors: dict[int, object] = {}

    def persistent_load(self, key: Any) -> object:
        index, (framework, dtype, shape, *rest) = key
        if index not in self.tensors:
            tensor = LoadedTensor(str(index), dtype, shape, self._parts[index])
            if framework == "torch":
                order, device, is_offloaded = rest
                tensor = tensor._replace(axes=[order.index(dimension) for dimension in range(len(order))])
                details = {"device": device, "offloaded": is_offloaded}
                self.tensors[index] = self._codec.unpack(TORCH_TENSOR, tensor, details)
            else:
                self.tensors[index] = self._codec.unpack(ARRAY, tensor, {})
        return self.tensors[index]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, _RENAMED_CLASSES.get((module, name), name))


class _RestrictedUnpickler(_Unpickler):
    """Admits only ordinary data."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return _make_plain_dtype
        # NumPy 2 has renamed its core.
        if name in _HARMLESS.get(module.replace("numpy._core.", "numpy.core."), ()):
            return super().find_class(module, name)
        if (found := self._codec.harmless_global(module, name)) is None:
            raise pickle_refusal(f"{module}.{name}")
        return found

    def _build(self: Any) -> None:
        """A pickle may change no class or function, and have no bytes taken for pointers to objects."""
        target, state = self.stack[-2:]
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(target, numpy.dtype):
            is_harmless = state[2:] == target.__reduce__()[2][2:]
        else:
            is_harmless = not callable(target) and type(target).__name__ not in ("ndarray", "Tensor")
        if not is_harmless:
            raise pickle_refusal(f"change to a {type(target).__name__}")
        _Unpickler.dispatch[pickle.BUILD[0]](self)

    dispatch = _Unpickler.dispatch | {pickle.BUILD[0]: _build}


def _make_plain_dtype(code: str, *_: object) -> Any:
    import numpy

    if not re.fullmatch(r"[biufcSU]\d+", code):
        raise pickle_refusal(f"numpy.dtype({code!r})")
    return numpy.dtype(code, copy=True)
