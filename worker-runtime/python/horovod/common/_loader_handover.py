"""Moves a loader to the position of the rank that its process has become, if it reads that rank's data.

Survivors are renumbered and joiners have a provisional rank, so a loader may have been built for another.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from horovod.common import _basics, _distributed_sampler, _entries, _loaders
from horovod.common._basics import rank, size
from horovod.common._generators import global_generators, rewinding
from horovod.common._objects import allgather_object
from horovod.common._state_compatibility import require_compatible


class Place(NamedTuple):
    rank: int
    size: int

    @classmethod
    def current(cls) -> "Place":
        return cls(rank(), size())


class Origin(Enum):
    """Where the script has given the state a loader."""

    ELSEWHERE = auto()
    # There it knows the new rank and size, so it answers for what the loader reads.
    RESET_CALLBACK = auto()


def hand_over(name: str, loader: Any, built_for: Place, origin: Origin, positions: Sequence[Any]) -> Place:
    """A collective. `positions` has one for each rank of the last commit. Returns the new `built_for`."""
    if _loaders.has_elastic_sampler(loader):
        _loaders.seek(loader, positions[0])
        return Place.current()
    is_retargeted = _retarget_sampler(loader, built_for)
    if is_retargeted or _loaders.is_dataset(loader):
        built_for = Place.current()
    everyone = allgather_object((built_for, origin), "elastic.loader")
    places = [place for place, _ in everyone]
    stale = [index for index, place in enumerate(places) if place != (index, size())]
    if len(positions) == size():
        if stale and not _is_free_of_first_rank(loader, positions[0], places):
            raise ValueError(
                f'The loader "{name}" of rank {stale[0]} was built for rank {places[stale[0]].rank} of '
                f"{places[stale[0]].size}, so it may read another rank's data. Assign state.{name} in a "
                "reset callback, give it a DistributedSampler, or use hvd.elastic.GlobalBatches."
            )
        _loaders.seek(loader, positions[rank()])
    elif not stale and all(_loaders.is_between_epochs(loader, each) for each in positions):
        _loaders.begin_epoch(loader)
    elif is_retargeted and _loaders.can_divide_anew(loader) and (rest := _loaders.at_another_size(positions)):
        _loaders.seek(loader, rest)
    elif not stale and any(origin is Origin.RESET_CALLBACK for _, origin in everyone):
        if _loaders.is_torchdata(loader):
            _loaders.begin_epoch(loader)
        if rank() == 0:
            warnings.warn(
                f'The loader "{name}" does not keep its position from {len(positions)} ranks to {size()}, '
                "so samples may repeat. hvd.elastic.GlobalBatches uses each once at any size.",
                stacklevel=1,
            )
    elif _is_one_for_all_ranks(loader, positions, places):
        _loaders.seek(loader, positions[0])
    else:
        _refuse_size(name, len(positions))
    return built_for


def _refuse_size(name: str, old_size: int) -> None:
    reason = (
        f'The loader "{name}" has read as one of {old_size}, and on {size()} ranks it would repeat or '
        "skip samples. Use hvd.elastic.GlobalBatches or ElasticSampler, or keep the job's size."
    )
    # The others can train on without the ranks that are too many.
    require_compatible(reason if rank() >= old_size else None)
    raise ValueError(reason)


def _retarget_sampler(loader: Any, built_for: Place) -> bool:
    """Returns whether a `DistributedSampler` divides the data among the ranks, and is now this rank's."""
    sampler = _loaders.sampler_of(loader)
    if not _distributed_sampler.is_distributed(sampler):
        return False
    if (sampler.rank, sampler.num_replicas) not in (built_for, Place.current()):
        return False
    _distributed_sampler.retarget(sampler, rank(), size())
    return True


def _is_free_of_first_rank(loader: Any, position: Any, places: list[Place]) -> bool:
    """A collective. Whether all processes would read the same if they were rank 0."""
    as_rank_0 = _next_batch(loader, position, 0)
    if not _is_unanimous(as_rank_0):
        return False
    # Processes that were built for one rank agree in any case, unless the loader asks `hvd.rank()` anew.
    if len({place.rank for place in places}) > 1:
        return True
    as_rank_1 = _next_batch(loader, position, 1)
    return _is_unanimous(as_rank_1) and as_rank_1 != as_rank_0


def _is_one_for_all_ranks(loader: Any, positions: Sequence[Any], places: list[Place]) -> bool:
    """A collective. Whether the position is that of the job, and so holds at any size."""
    if _loaders.is_dataset(loader):
        return len(set(map(_entries.encode, positions))) == 1
    if min(len(positions), len({place.rank for place in places})) < 2:
        return False
    return _is_unanimous(_next_batch(loader, positions[rank() % len(positions)], rank()))


def _is_unanimous(digest: bytes | None) -> bool:
    return set(allgather_object(digest, "elastic.batch")) == {digest} and digest is not None


@contextmanager
def _pretending_rank(number: int) -> Iterator[None]:
    """Within, `hvd.rank()` gives `number`, also in the workers that a loader forks."""
    real = _basics._current_topology()
    _basics._topology = real._replace(rank=number)
    try:
        yield
    finally:
        _basics._topology = real


def _next_batch(loader: Any, position: Any, as_rank: int) -> bytes | None:
    """A digest of the batch after `position`, or None if the loader cannot read one there."""
    generators = [*global_generators().values(), *_loaders.generators(loader).values()]
    with rewinding(generators), _pretending_rank(as_rank):
        for generator in generators:
            if generator.read() is not None:
                generator.seed(0)
        try:
            # A loader may keep the position that it is given, and move it.
            _loaders.seek(loader, _entries.decode(_entries.encode(position)))
            # The position may be the very end of an epoch.
            batch = next((batch for _ in range(2) for batch in loader), None)
            return None if batch is None else hashlib.sha256(b"".join(_entries.encode(batch))).digest()
        # The position of another rank's data may fit in no way, and the others wait for the answer.
        except Exception:
            return None
