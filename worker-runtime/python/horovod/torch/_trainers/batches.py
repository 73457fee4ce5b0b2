"""A trainer's micro-batches, as its nominal size would have them, dealt out to the ranks that the job has.

Each is read with random numbers of its own. So neither a loader's workers nor its reading ahead have a
state that a snapshot would have to hold.
"""

import contextlib
import functools
import hashlib
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from horovod.common._global_batches import seed_host_generators
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

# The most that a report may hold.
_MAX_SIZES = 256

# Takes an epoch and some of the nominal ranks, and gives the batches of each.
Streams = Callable[[int, Iterable[int]], dict[int, list[Any]]]


def _seed_of(*words: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=8).digest(), "little")


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """What is drawn on the CPU within follows from `seed`, and does not shift the trainer's own numbers."""
    numpy = sys.modules.get("numpy")
    before = random.getstate(), torch.get_rng_state(), numpy.random.get_state() if numpy else None
    seed_host_generators(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        torch.set_rng_state(before[1])
        if numpy:
            numpy.random.set_state(before[2])


class _Indices(list[Any]):
    """A loader's worker imports this module to unpickle one, and so gets the change below."""

    seed: int


def _fetch(fetcher: Any, indices: Any, stock: Any = _MapDatasetFetcher.fetch) -> Any:
    if type(indices) is not _Indices:
        return stock(fetcher, indices)
    with _seeded(indices.seed):
        return stock(fetcher, list(indices))


def _get_iterator(loader: DataLoader[Any], stock: Any = DataLoader._get_iterator) -> Any:
    """A loader whose workers persist draws its seed once in each process, and so again after a restart."""
    with torch.random.fork_rng(devices=[], enabled=loader.persistent_workers):
        return stock(loader)


_MapDatasetFetcher.fetch = _fetch  # type: ignore[method-assign]
DataLoader._get_iterator = _get_iterator  # type: ignore[method-assign,assignment]


def loader_obstacle(loader: Any) -> str | None:
    """Why a loader's place in an epoch cannot be set, if it cannot."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return f"its training data come from a {type(loader).__name__}, and not from one plain DataLoader."
    if isinstance(loader.dataset, IterableDataset):
        return "its training data are an IterableDataset, in which Roundel cannot seek."
    if loader.batch_sampler is None or not getattr(loader, "in_order", True):
        return "its DataLoader has batch_size=None or in_order=False."
    try:
        len(loader)
    except TypeError:
        return "its sampler has no length."
    return None


def fingerprint(dataset: Any) -> list[object]:
    """It tells a split that was drawn anew, or data that have grown."""
    if isinstance(dataset, Subset):
        indices = torch.as_tensor(dataset.indices).tolist()
        return [_seed_of(indices), *fingerprint(dataset.dataset)]
    return [len(dataset)] if hasattr(dataset, "__len__") else []


def usable_sizes(nominal_size: int, *counts: int) -> list[int]:
    """The sizes at which each of these counts of a rank's micro-batches stays whole."""
    whole = nominal_size * math.gcd(*counts)
    small = [each for each in range(1, math.isqrt(whole) + 1) if whole % each == 0]
    return sorted({*small, *(whole // each for each in small)})[:_MAX_SIZES]


def _samplers_in(sampler: Any) -> list[Any]:
    """From the outermost to the one that chooses the samples."""
    inner = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *_samplers_in(inner)]


def batches_of(batch_sampler: Any, epoch: int) -> list[Any]:
    for sampler in _samplers_in(batch_sampler):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    return [list(batch) for batch in batch_sampler]


def follows_from_epoch(batch_sampler: Any) -> bool:
    """Whether an epoch's order is known not to depend on the epochs that this process has gone through."""
    kind = type(_samplers_in(batch_sampler)[-1])
    return kind in (DistributedSampler, SequentialSampler) or kind.__name__ == "SeedableRandomSampler"


class BatchPlan:
    """Takes the place of a loader's batch sampler.

    The micro-batches of an epoch are numbered through the nominal ranks in turn, and go to the real ranks
    in turn. So a step holds the same ones at any size that divides their number.
    """

    def __init__(
        self,
        original: Any,
        streams: Streams,
        nominal_length: int,
        *,
        nominal_size: int,
        rank: int,
        size: int,
        seed: int,
        current_epoch: Callable[[], int],
    ) -> None:
        self._original, self._streams, self._current_epoch = original, streams, current_epoch
        self._nominal_size, self._seed = nominal_size, seed
        self._numbers = range(rank, nominal_length * nominal_size, size)
        self._epoch, self._batches = -1, dict[int, list[Any]]()
        self._start = 0, 0

    def __getattr__(self, name: str) -> Any:
        # The trainers read such attributes as `batch_size`.
        return getattr(vars(self).get("_original"), name)

    def __len__(self) -> int:
        return len(self._numbers)

    def seek(self, epoch: int, batches: int) -> None:
        """That epoch leaves out so many of this rank's micro-batches."""
        self._start = epoch, batches

    def __iter__(self) -> Iterator[Sequence[Any]]:
        epoch = self._current_epoch()
        self._draw(epoch)
        for number in self._numbers[self._start[1] if epoch == self._start[0] else 0 :]:
            turn, nominal_rank = divmod(number, self._nominal_size)
            if turn < len(self._batches[nominal_rank]):
                indices = _Indices(self._batches[nominal_rank][turn])
                indices.seed = _seed_of(self._seed, epoch, number)
                yield indices

    def _draw(self, epoch: int) -> None:
        """A sampler may have a generator of its own, which must go through the earlier epochs too."""
        first = max(self._epoch + 1, epoch if follows_from_epoch(self._original) else 0)
        ranks = {number % self._nominal_size for number in self._numbers[: self._nominal_size]}
        for each in range(first, epoch + 1):
            with _seeded(_seed_of(self._seed, each)):
                self._epoch, self._batches = each, self._streams(each, ranks)


def own_stream(batch_sampler: Any) -> Streams:
    """For a sampler that can serve only the size that it was made for."""
    return functools.partial(_own_stream, batch_sampler)


def _own_stream(batch_sampler: Any, epoch: int, ranks: Iterable[int]) -> dict[int, list[Any]]:
    return dict.fromkeys(ranks, batches_of(batch_sampler, epoch))
