"""Checks that ranks have the same weights, to catch a forgotten broadcast or models that differ."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from horovod.common._basics import rank
from horovod.common._objects import allgather_object, broadcast_object
from horovod.common.exceptions import _MismatchError
from horovod.common.process_sets import ProcessSet

_SAMPLES = 256
_has_warned = False


def sample(flat: Any) -> Any:
    """Some elements from all over a 1-D tensor of any framework."""
    return flat[:: max(flat.shape[0] // _SAMPLES, 1)]


def fingerprint(values: object) -> int:
    """Of a `sample`, as a list."""
    return zlib.crc32(repr(values).encode())


def warn_if_different(fingerprints: Sequence[Mapping[str, int]], process_set: ProcessSet, fix: str) -> None:
    """Takes each member's fingerprints, by the weights' names. The first member warns, once."""
    global _has_warned
    ranks, first = process_set.ranks, fingerprints[0]
    pairs = zip(ranks, fingerprints, strict=True)
    odd = next(
        ((name, other) for other, own in pairs for name in first if own.get(name) != first[name]), None
    )
    if odd is not None and rank() == ranks[0] and not _has_warned:
        _has_warned = True
        warnings.warn(
            f'Ranks {ranks[0]} and {odd[1]} start from different weights, such as "{odd[0]}", '
            f"so they train different models. {fix}",
            stacklevel=2,
        )


def require_same(fingerprints: Sequence[Mapping[str, int]], process_set: ProcessSet, fix: str) -> None:
    """Takes each member's fingerprints, by the weights' names, and raises if they differ."""
    require_same_on(dict(zip(process_set.ranks, fingerprints, strict=True)), fix)


def require_same_on(fingerprints: Mapping[int, Mapping[str, int]], fix: str) -> None:
    """Takes the fingerprints by rank."""
    first_rank, first = next(iter(fingerprints.items()))
    for other, own in fingerprints.items():
        if odd := next((name for name in first if own.get(name) != first[name]), None):
            raise _MismatchError(
                f'Ranks {first_rank} and {other} have different weights, such as "{odd}", '
                f"so they would train different models. {fix}"
            )


def check_same_names(names: list[str], root_rank: int) -> None:
    """A name that only some ranks have would be waited for without end."""
    expected = broadcast_object(names, root_rank, "broadcast_parameters.names")
    odd = min(set(names) ^ set(expected), default=None)
    for other, name in enumerate(allgather_object(odd, "broadcast_parameters.names")):
        if name is not None:
            has, lacks = (root_rank, other) if name in expected else (other, root_rank)
            raise _MismatchError(
                f'broadcast_parameters: "{name}" is on rank {has} but not on rank {lacks}. '
                "Build the same model on every rank."
            )
