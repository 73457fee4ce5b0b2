"""Moves a loader to the position of the rank that its process has become, if it reads that rank's data.

Survivors are renumbered and joiners have a provisional rank, so a loader may have been built for another.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from horovod.common import _basics, _distributed_sampler, _entries, _loaders
from horovod.common._basics import is_elastic, rank, size
from horovod.common._generators import global_generators, rewinding
from horovod.common._objects import allgather_object, broadcast_object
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


class Data(Enum):
    """Whether a loader's data depends on the rank that it was built for."""

    UNEXAMINED = auto()
    MAY_BE_BOUND = auto()
    # It goes by the position and by `hvd.rank()` alone.
    UNBOUND = auto()


@dataclass
class Provenance:
    built_for: Place
    origin: Origin
    data: Data = Data.UNEXAMINED


def hand_over(name: str, loader: Any, own: Provenance, positions: Sequence[Any]) -> None:
    """A collective. `positions` has one for each rank of the last commit, or none at a fresh start."""
    if _loaders.has_elastic_sampler(loader):
        _loaders.seek(loader, positions[0] if positions else _loaders.position(loader))
        return
    is_retargeted = _retarget_sampler(loader, own.built_for)
    if is_retargeted or _loaders.is_dataset(loader):
        own.built_for, own.data = Place.current(), Data.MAY_BE_BOUND
    everyone: list[Provenance] = allgather_object(own, "elastic.loader")
    is_rebuilt = any(each.origin is Origin.RESET_CALLBACK for each in everyone)
    own.origin = Origin.ELSEWHERE
    if any(each.data is Data.UNBOUND for each in everyone):
        own.data = Data.UNBOUND
    elif is_elastic() and not is_rebuilt and all(each.data is Data.UNEXAMINED for each in everyone):
        # Joiners share one provisional rank, so later there may be no two loaders to compare.
        own.data = _examine(loader, everyone)
    if not positions:
        position = _copy(_loaders.position(loader))
        _require_own_data(name, loader, own, everyone, broadcast_object(position, 0, "elastic.position"))
        # The loader is then as a rollback to this point would leave it.
        _loaders.seek(loader, position)
    elif len(positions) == size():
        _require_own_data(name, loader, own, everyone, positions[0])
        _loaders.seek(loader, positions[rank()])
    elif is_retargeted and (rest := _loaders.at_another_size(loader, positions)):
        _loaders.seek(loader, rest)
    elif _first_misplaced(everyone) is not None and own.data is not Data.UNBOUND:
        _refuse_size(name, len(positions))
    else:
        _change_size(name, loader, positions, is_rebuilt)


def _first_misplaced(everyone: list[Provenance]) -> int | None:
    return next((index for index, each in enumerate(everyone) if each.built_for != (index, size())), None)


def _are_built_apart(everyone: list[Provenance]) -> bool:
    return len({each.built_for.rank for each in everyone}) > 1


def _examine(loader: Any, everyone: list[Provenance]) -> Data:
    """A collective. The data is unbound if all read the same from the position of rank 0."""
    if not _are_built_apart(everyone):
        return Data.UNEXAMINED
    position = _copy(_loaders.position(loader))
    batch = _next_batch(loader, broadcast_object(position, 0, "elastic.position"), rank())
    _loaders.seek(loader, position)
    return Data.UNBOUND if _is_unanimous(batch) else Data.MAY_BE_BOUND


def _require_own_data(
    name: str, loader: Any, own: Provenance, everyone: list[Provenance], position: Any
) -> None:
    """A collective. A loader that asks `hvd.rank()` as it reads gives all the same if all are rank 0."""
    if own.data is Data.UNBOUND or (misplaced := _first_misplaced(everyone)) is None:
        return
    as_rank_0 = _next_batch(loader, position, 0)
    is_unbound = _is_unanimous(as_rank_0)
    if is_unbound and not _are_built_apart(everyone):
        # Loaders that were built for one rank would agree in any case.
        as_rank_1 = _next_batch(loader, position, 1)
        is_unbound = _is_unanimous(as_rank_1) and as_rank_1 != as_rank_0
    if not is_unbound:
        place = everyone[misplaced].built_for
        raise ValueError(
            f'The loader "{name}" of rank {misplaced} was built for rank {place.rank} of {place.size}, so it '
            "may read another rank's data. Give the state a new one in a reset callback, give it a "
            "DistributedSampler, or use hvd.elastic.GlobalBatches."
        )
    own.data = Data.UNBOUND


def _change_size(name: str, loader: Any, positions: Sequence[Any], is_rebuilt: bool) -> None:
    """A collective, for a loader that reads its rank's data, but whose epoch cannot be divided anew."""
    if all(_loaders.is_between_epochs(loader, each) for each in positions):
        _loaders.begin_epoch(loader)
    elif is_rebuilt:
        if _loaders.is_torchdata(loader):
            _loaders.begin_epoch(loader)
        if rank() == 0:
            warnings.warn(
                f'The loader "{name}" does not keep its position from {len(positions)} ranks to {size()}, '
                "so samples may repeat. hvd.elastic.GlobalBatches uses each once at any size.",
                stacklevel=1,
            )
    elif _is_one_for_all_ranks(loader, positions):
        _loaders.seek(loader, positions[0])
    else:
        _refuse_size(name, len(positions))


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


def _is_one_for_all_ranks(loader: Any, positions: Sequence[Any]) -> bool:
    """A collective. Whether the position is that of the job, and so holds at any size."""
    if _loaders.is_dataset(loader):
        return len({*map(_entries.encode, positions)}) == 1
    if min(len(positions), size()) < 2:
        return False
    return _is_unanimous(_next_batch(loader, positions[rank() % len(positions)], rank()))


def _copy(position: Any) -> Any:
    """A loader may keep the position that it gives or is given, and move it."""
    return _entries.decode(_entries.encode(position))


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
            _loaders.seek(loader, _copy(position))
            # The position may be the very end of an epoch.
            batch = next((batch for _ in range(2) for batch in loader), None)
            return None if batch is None else hashlib.sha256(b"".join(_entries.encode(batch))).digest()
        # The position of another rank's data may fit in no way, and the others wait for the answer.
        except Exception:
            return None
