"""PyTorch's `DistributedSampler`, which is made for one rank and size, in a job where those change."""

import copy
import itertools
import sys
from typing import Any

from horovod.common._frameworks import is_instance


def is_distributed(sampler: object) -> bool:
    return is_instance(sampler, "torch.utils.data", "DistributedSampler")


def has_known_order(sampler: object) -> bool:
    """A subclass with an `__iter__` of its own may divide the samples in another way."""
    names = "DistributedSampler.__iter__", "StatefulDistributedSampler.__iter__"
    method = getattr(type(sampler), "__iter__", None)
    return is_distributed(sampler) and getattr(method, "__qualname__", None) in names


def retarget(sampler: Any, rank: int, size: int) -> None:
    if sampler.num_replicas != size:
        samples = len(sampler.dataset)
        sampler.num_samples = samples // size if sampler.drop_last else -(-samples // size)
        sampler.total_size = sampler.num_samples * size
    sampler.rank, sampler.num_replicas = rank, size


def share_of_rest(sampler: Any, skipped: int) -> list[int]:
    """The sampler's rank's share of the epoch, without the first `skipped` samples of all ranks."""
    whole = copy.copy(sampler)
    retarget(whole, 0, 1)
    rest = [*sys.modules["torch.utils.data"].DistributedSampler.__iter__(whole)][skipped:]
    size = sampler.num_replicas
    each = len(rest) // size if sampler.drop_last else -(-len(rest) // size)
    return [*itertools.islice(itertools.cycle(rest), sampler.rank, each * size, size)]


def forget_count(sampler: Any) -> None:
    """torchdata's sampler keeps its count until it is next read, even if that is in a new epoch."""
    if is_instance(sampler, "torchdata.stateful_dataloader.sampler", "StatefulDistributedSampler"):
        sampler.yielded, sampler.next_yielded = 0, None
