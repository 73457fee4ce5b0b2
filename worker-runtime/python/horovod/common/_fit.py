"""Whether every rank can take over the state of rank 0."""

from horovod.common._objects import allgather_object
from horovod.common.exceptions import _MisfitError


def require_fit(obstacle: str | None) -> None:
    """A collective. Raises on every rank if any has an `obstacle` to taking the form of rank 0's state."""
    obstacles = {rank: text for rank, text in enumerate(allgather_object(obstacle, "elastic.fit")) if text}
    if obstacles:
        raise _MisfitError(obstacles)
