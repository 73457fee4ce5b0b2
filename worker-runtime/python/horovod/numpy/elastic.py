"""Programs that go on when workers come and go."""

from collections.abc import Iterator
from typing import Any

import numpy
from horovod.common import elastic
from horovod.common._basics import rank
from horovod.common._elastic_loop import run
from horovod.common._objects import broadcast_object

__all__ = ["NumpyState", "run"]


class NumpyState(elastic.ObjectState):
    """Arrays, and any other values that can be pickled. Each keyword becomes an attribute."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(broadcast_object, rank, **kwargs)

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """Any array may be weights. A single number is more likely a loss, or a best score."""
        for name, value in exported.items():
            items = (
                value.items()
                if isinstance(value, dict)
                else enumerate(value)
                if isinstance(value, list | tuple)
                else [("", value)]
            )
            for key, each in items:
                if (
                    isinstance(each, numpy.ndarray)
                    and each.size > 1
                    and each.dtype.kind in "fc"
                    and not numpy.isfinite(each).all()
                ):
                    yield f"{name}.{key}".rstrip(".")
