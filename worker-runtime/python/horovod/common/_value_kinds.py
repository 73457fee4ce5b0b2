"""The ordinary values that JSON lacks, and how a checkpoint holds each without a pickle."""

import argparse
import collections
import datetime
import pathlib
import random
import types
from collections.abc import Callable
from typing import Any, NamedTuple

# A value's content, and further details by name. Both are values of a checkpoint in their turn.
Pieces = tuple[Any, dict[str, Any]]


class Kind(NamedTuple):
    # Checkpoints store this, and the names of the details.
    tag: str
    # Subclasses do not count, since they may hold more.
    types: tuple[type, ...]
    # Checked when a checkpoint is loaded, so that it cannot ask for `tuple(range(10**12))`.
    content: type | tuple[type, ...]
    # Returns None for a value that needs a pickle after all.
    take_apart: Callable[[Any], Pieces | None]
    # Takes the content, and the details as keywords.
    put_together: Callable[..., Any]


_FACTORIES = {each.__name__: each for each in (dict, float, int, list, set, str)}


def _simple(kind: type, content: type) -> Kind:
    """For a type that converts to its content and back."""
    return Kind(kind.__name__, (kind,), content, lambda value: (content(value), {}), kind)


def _mapping(kind: type) -> Kind:
    """A module's `state_dict` has its version in an attribute."""

    def take_apart(value: Any) -> Pieces:
        return dict(value), {"attributes": vars(value)} if vars(value) else {}

    def put_together(items: dict[Any, Any], attributes: dict[str, Any] | None = None) -> Any:
        value = kind(items)
        vars(value).update(attributes or {})
        return value

    return Kind(kind.__name__, (kind,), dict, take_apart, put_together)


def _namespace(kind: type) -> Kind:
    def put_together(attributes: dict[str, Any]) -> Any:
        value = kind()
        vars(value).update(attributes)
        return value

    return Kind(kind.__name__, (kind,), dict, lambda value: (vars(value), {}), put_together)


def _time(kind: Any) -> Kind:
    def take_apart(value: Any) -> Pieces | None:
        is_simple = type(getattr(value, "tzinfo", None)) in (type(None), datetime.timezone)
        return (value.isoformat(), {}) if is_simple and not getattr(value, "fold", 0) else None

    return Kind(kind.__name__, (kind,), str, take_apart, kind.fromisoformat)


def _take_defaultdict_apart(value: Any) -> Pieces | None:
    name = next((name for name, each in _FACTORIES.items() if each is value.default_factory), None)
    return (dict(value), {"factory": name}) if name else None


def _make_random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


BUILT_IN_KINDS = [
    _simple(tuple, list),
    _simple(set, list),
    _simple(frozenset, list),
    _simple(bytearray, bytes),
    _simple(pathlib.PosixPath, str),
    _mapping(collections.OrderedDict),
    _mapping(collections.Counter),
    _namespace(argparse.Namespace),
    _namespace(types.SimpleNamespace),
    _time(datetime.datetime),
    _time(datetime.date),
    Kind(
        "complex", (complex,), list, lambda value: ([value.real, value.imag], {}), lambda pair: complex(*pair)
    ),
    Kind(
        "range",
        (range,),
        list,
        lambda value: ([value.start, value.stop, value.step], {}),
        lambda bounds: range(*bounds),
    ),
    Kind(
        "timedelta",
        (datetime.timedelta,),
        list,
        lambda value: ([value.days, value.seconds, value.microseconds], {}),
        lambda lengths: datetime.timedelta(*lengths),
    ),
    Kind(
        "deque",
        (collections.deque,),
        list,
        lambda value: (list(value), {"maxlen": value.maxlen}),
        collections.deque,
    ),
    Kind(
        "defaultdict",
        (collections.defaultdict,),
        dict,
        _take_defaultdict_apart,
        lambda items, factory: collections.defaultdict(_FACTORIES[factory], items),
    ),
    Kind("Random", (random.Random,), tuple, lambda value: (value.getstate(), {}), _make_random),
]
