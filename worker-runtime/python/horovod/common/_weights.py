"""Checks that ranks have the same weights, to catch a forgotten broadcast or models that differ."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from horovod.common._objects import allgather_object, broadcast_object
from horovod.common.exceptions import _MismatchError
from horovod.common.process_sets import ProcessSet

_SAMPLES = 256


def sample(flat: Any) -> Any:
    """Some elements from all over a 1-D tensor of any framework."""
    return flat[:: max(flat.shape[0] // _SAMPLES, 1)]


def fingerprint(values: object) -> int:
    """A checksum of a `sample` that has been turned into a list."""
    return zlib.crc32(repr(values).encode())


def require_same(fingerprints: Sequence[Mapping[str, int]], process_set: ProcessSet, fix: str) -> None:
    """Takes each member's fingerprints, by the weights' names, and raises if they differ."""
    require_same_on(dict(zip(process_set.ranks, fingerprints, strict=True)), fix)


def require_same_on(fingerprints: Mapping[int, Mapping[str, int]], fix: str) -> None:
    """`require_same`, for fingerprints that are keyed by rank."""
    first_rank, first = next(iter(fingerprints.items()))
    for other, own in fingerprints.items():
        if odd := next((name for name in first if own.get(name) != first[name]), None):
            raise _MismatchError(
                f'Ranks {first_rank} and {other} have different weights, such as "{odd}", '
                f"so they would train different models. {fix}"
            )


def check_same_names(names: list[str], root_rank: int) -> None:
    """Raise unless all ranks have the same names. One that only some have would be waited for for ever."""
    expected = broadcast_object(names, root_rank, "broadcast_parameters.names")
    odd = min(set(names) ^ set(expected), default=None)
    for other, name in enumerate(allgather_object(odd, "broadcast_parameters.names")):
        if name is not None:
            has, lacks = (root_rank, other) if name in expected else (other, root_rank)
            raise _MismatchError(
                f'broadcast_parameters: "{name}" is on rank {has} but not on rank {lacks}. '
                "Build the same model on every rank."
            )
