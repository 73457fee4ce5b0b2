"""NumPy's ordinary values besides arrays. NumPy need not be installed, so this is imported late."""

import contextlib
import importlib
from typing import Any

import numpy
from horovod.common._value_kinds import Kind, Pieces

_BIT_GENERATORS = {
    name: getattr(numpy.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_SCALARS = tuple(each for each in set(numpy.sctypeDict.values()) if numpy.dtype(each).kind in "biufcmMSU")


def dtype_name(dtype: Any) -> str | None:
    """What `dtype_of` takes, unless the elements are records or objects, or have no bytes."""
    if dtype.type.__module__.partition(".")[0] == "ml_dtypes" or (dtype.kind in "biufc" and dtype.isnative):
        return str(dtype.name)
    return str(dtype.str) if dtype.kind in "biufcmMSU" and dtype.itemsize else None


def dtype_of(name: str) -> Any:
    with contextlib.suppress(TypeError):
        return numpy.dtype(name)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"NumPy has no type {name}, which needs PyTorch or the package ml_dtypes") from None


def _take_scalar_apart(value: Any) -> Pieces:
    if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        return value.item(), {"dtype": value.dtype.name}
    return numpy.array(value), {}


def _make_scalar(content: Any, dtype: str | None = None) -> Any:
    return numpy.array(content, dtype)[()]


def _take_bit_generator_apart(value: Any) -> Pieces | None:
    # `spawn` goes on from the seed sequence, and not from the state.
    seeds = value._seed_seq
    if type(seeds) is not numpy.random.SeedSequence:
        return (value.state, {}) if seeds is None else None
    return value.state, {"seeds": seeds}


def _make_bit_generator(state: dict[str, Any], seeds: Any = None) -> Any:
    generator = _BIT_GENERATORS[state["bit_generator"]](seeds)
    generator.state = state
    return generator


def _take_random_state_apart(value: Any) -> Pieces | None:
    state = value.get_state(legacy=False)
    return (state, {}) if state["bit_generator"] in _BIT_GENERATORS else None


def _make_random_state(state: dict[str, Any]) -> Any:
    generator = numpy.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


KINDS = [
    Kind("numpy.scalar", _SCALARS, (int, float, numpy.ndarray), _take_scalar_apart, _make_scalar),
    Kind(
        "numpy.dtype",
        tuple(type(numpy.dtype(each)) for each in _SCALARS),
        str,
        lambda value: (value.str, {}),
        numpy.dtype,
    ),
    Kind(
        "numpy.SeedSequence",
        (numpy.random.SeedSequence,),
        dict,
        lambda value: (value.state, {}),
        lambda state: numpy.random.SeedSequence(**state),
    ),
    Kind(
        "numpy.BitGenerator",
        (*_BIT_GENERATORS.values(),),
        dict,
        _take_bit_generator_apart,
        _make_bit_generator,
    ),
    Kind(
        "numpy.Generator",
        (numpy.random.Generator,),
        numpy.random.BitGenerator,
        lambda value: (
            (value.bit_generator, {}) if type(value.bit_generator) in _BIT_GENERATORS.values() else None
        ),
        numpy.random.Generator,
    ),
    Kind(
        "numpy.RandomState", (numpy.random.RandomState,), dict, _take_random_state_apart, _make_random_state
    ),
]
