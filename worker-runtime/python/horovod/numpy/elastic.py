"""Programs that go on when workers come and go."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from horovod.common import elastic
from horovod.common._basics import rank
from horovod.common._elastic_loop import run
from horovod.common._load_checkpoint import load_checkpoint
from horovod.common._objects import broadcast_object
from horovod.common._per_rank import PerRank
from horovod.numpy._calls import Array
from horovod.numpy._replicas import RegisteredReplicas, can_be_replica

__all__ = ["NumpyState", "PerRank", "load_checkpoint", "run"]


class NumpyState(elastic.ObjectState):
    """Arrays, and any other values that can be pickled.

    Args:
        **kwargs: The values. Each becomes an attribute.
    """

    _replica_names: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(broadcast_object, rank, **kwargs)

    def register_replicas(self, names: Iterable[str]) -> None:
        """Have `elastic.run` compare these values across the ranks, and heal a rank on which they differ.

        Args:
            names: Keywords of this state. Each is an array of floats, or a list, tuple or dict that has some.

        Raises:
            ValueError: One of them is not.
        """
        for name in names:
            if not _arrays_in(name, self._values().get(name)):
                raise ValueError(f'"{name}" is no array of floats that all ranks share, and holds none.')
            self._replica_names += (name,)

    def _replicas(self, committed: bool) -> RegisteredReplicas | None:
        if not self._replica_names:
            return None
        values = self._saved_values if committed else vars(self)
        return RegisteredReplicas(
            [each for name in self._replica_names for each in _arrays_in(name, values[name])]
        )

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """Any array may be weights. A single number is more likely a loss, or a best score."""
        for name, value in exported.items():
            for path, each in _with_paths(name, value):
                if (
                    isinstance(each, numpy.ndarray)
                    and each.size > 1
                    and each.dtype.kind in "fc"
                    and not numpy.isfinite(each).all()
                ):
                    yield path


def _arrays_in(name: str, value: Any) -> list[tuple[str, Array]]:
    if not isinstance(value, dict | list | tuple):
        return [(name, value)] if can_be_replica(value) else []
    return [found for path, each in _with_paths(name, value) for found in _arrays_in(path, each)]


def _with_paths(name: str, value: Any) -> list[tuple[str, Any]]:
    """The items of a container, or else the value itself."""
    if not isinstance(value, dict | list | tuple):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [(f"{name}.{key}", each) for key, each in items]
