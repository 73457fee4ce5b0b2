"""State that outlives a change of the job's membership."""

from collections.abc import Callable
from typing import Any

from horovod.common import _elastic_loop
from horovod.common._per_rank import PerRank
from horovod.common._state import ObjectState, State

__all__ = ["ObjectState", "PerRank", "State", "run_fn"]


def run_fn(func: Callable[..., Any], reset: Callable[[], object]) -> Callable[..., Any]:
    """`hvd.elastic.run`, for a framework of your own.

    Args:
        func: The training function. Its first argument is the state.
        reset: Never called, since Roundel enters each new membership itself.
    """
    return _elastic_loop.run(func)
