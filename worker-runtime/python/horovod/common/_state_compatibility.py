"""Whether every rank can take over the state of rank 0."""

from horovod.common._objects import allgather_object
from horovod.common.exceptions import _IncompatibleStateError


def require_compatible(obstacle: str | None) -> None:
    """A collective. Raises on every rank if any has an `obstacle` to taking over rank 0's state."""
    answers = allgather_object(obstacle, "elastic.compatibility")
    if obstacles := {rank: text for rank, text in enumerate(answers) if text}:
        raise _IncompatibleStateError(obstacles)
