"""What all ranks should hold alike. The runtime decides when to compare it, and who takes whose."""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from horovod._roundel import ReplicaKind
from horovod.common._basics import rank

# Weights are measured in pieces of so many elements, so that a GPU needs little room for it.
_MAX_PIECE_ELEMENTS = 1 << 22


class Weight(NamedTuple):
    # For messages. All ranks know it by its key in `Replicas._find_weights`.
    name: str
    kind: ReplicaKind
    # A tensor or an array.
    value: Any
    write: Callable[[Any], object]


class OptimizerPart(NamedTuple):
    """A part of an optimizer's state or settings that is small enough to be held twice."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class Distance(NamedTuple):
    # How many have other bits.
    elements: int = 0
    gap: float = 0.0
    magnitude: float = 0.0
    epsilon: float = 0.0


class Replicas:
    """A state's replicas, for the length of one comparison. A subclass finds them in its framework.

    The public methods are those of the runtime's trait of the same name.
    """

    def _find_weights(self) -> dict[str, Weight]:
        raise NotImplementedError

    def _settings(self) -> Iterator[tuple[str, float]]:
        return iter(())

    def _optimizer_parts(self) -> dict[str, OptimizerPart]:
        return {}

    def _checksum(self, value: Any) -> int:
        raise NotImplementedError

    def _broadcast(self, value: Any, root: int) -> Any:
        raise NotImplementedError

    def _flat(self, value: Any, like: Any) -> Any:
        """Its real numbers in one contiguous row, on the device of `like`."""
        raise NotImplementedError

    def _bits(self, flat: Any) -> Any:
        """A view as integers, in which NaN equals NaN and the two zeros differ."""
        raise NotImplementedError

    def _epsilon(self, flat: Any) -> float:
        """It is 0 for a type that does not round, or has no arithmetic."""
        raise NotImplementedError

    def advice(self) -> str:
        raise NotImplementedError

    @functools.cached_property
    def _weights(self) -> dict[str, Weight]:
        return self._find_weights()

    def read(self, skipped: list[str]) -> list[tuple[str, str, ReplicaKind, int]]:
        left_out = set(skipped)
        weights = [
            (key, weight.name, weight.kind, self._checksum(weight.value))
            for key, weight in self._weights.items()
            if weight.kind == ReplicaKind.TRAINED or key not in left_out
        ]
        settings = [(name, name, ReplicaKind.SETTING, _bits_of(number)) for name, number in self._settings()]
        return weights + settings

    def _fetch(self, key: str, root: int) -> tuple[Weight, Any] | None:
        """A collective. This rank's weight and the value of `root`, if they are of one shape and type."""
        own = self._weights.get(key)
        theirs = self._broadcast(own.value if own and rank() == root else None, root)
        if own is None or (own.value.shape, own.value.dtype) != (theirs.shape, theirs.dtype):
            return None
        return own, theirs

    def distance(self, key: str, root: int) -> Distance:
        if (fetched := self._fetch(key, root)) is None:
            return Distance()
        like = fetched[0].value
        own, theirs = self._flat(like, like), self._flat(fetched[1], like)
        elements, gap, magnitude, epsilon = 0, 0.0, 0.0, self._epsilon(own)
        for start in range(0, len(own), _MAX_PIECE_ELEMENTS):
            mine, other = (each[start : start + _MAX_PIECE_ELEMENTS] for each in (own, theirs))
            differs = self._bits(mine) != self._bits(other)
            elements += (count := int(differs.sum()))
            if epsilon:
                magnitude = max(magnitude, _largest(other))
            if count:
                gap = max(gap, _largest(mine[differs] - other[differs]) if epsilon else math.inf)
        return Distance(elements, gap, magnitude, epsilon)

    def share_weight(self, key: str, root: int, takes: bool) -> None:
        if (fetched := self._fetch(key, root)) is not None and takes:
            own, theirs = fetched
            own.write(theirs)

    def share_optimizers(self, root: int, takes: bool) -> None:
        parts = self._optimizer_parts()
        for key in self._broadcast([*parts], root):
            theirs = self._broadcast(parts[key].read() if rank() == root else None, root)
            if takes and key in parts:
                parts[key].write(theirs)


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little")


def _largest(values: Any) -> float:
    largest = float(abs(values).max())
    return math.inf if math.isnan(largest) else largest
