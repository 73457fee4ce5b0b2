"""Programs that go on when workers come and go."""

from collections.abc import Iterator
from typing import Any

import numpy
from horovod.common import elastic
from horovod.common._basics import rank
from horovod.common._elastic_loop import run
from horovod.common._load_checkpoint import load_checkpoint
from horovod.common._objects import broadcast_object
from horovod.common._per_rank import PerRank

__all__ = ["NumpyState", "PerRank", "load_checkpoint", "run"]


class NumpyState(elastic.ObjectState):
    """Arrays, and any other values that can be pickled.

    Args:
        **kwargs: The values. Each becomes an attribute.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(broadcast_object, rank, **kwargs)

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


def _with_paths(name: str, value: Any) -> list[tuple[str, Any]]:
    """The items of a container, or else the value itself."""
    if not isinstance(value, dict | list | tuple):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [(f"{name}.{key}", each) for key, each in items]
