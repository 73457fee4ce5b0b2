"""Collectives on PyTorch tensors.

Calls with equal names meet, in whatever order the ranks make them. Calls with no name meet in the
order in which they are made. Leave a tensor alone while an in-place call on it is in flight.
"""

import itertools

import torch
from horovod.common._basics import (
    cross_rank,
    cross_size,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    session,
    shutdown,
    size,
)
from horovod.common._reduce_ops import Average, Max, Min, Product, Sum, resolve
from horovod.common.process_sets import global_process_set
from horovod.torch import _autograd, _calls
from horovod.torch.compression import Compression, Compressor

__all__ = [
    "Average",
    "Max",
    "Min",
    "Product",
    "Sum",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "cross_rank",
    "cross_size",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]

_in_flight: dict[int, _calls.Started] = {}
_handles = itertools.count(1)


def _register(started: _calls.Started) -> int:
    handle = next(_handles)
    _in_flight[handle] = started
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    started = _in_flight.get(handle)
    if started is None:
        raise ValueError(f"Handle {handle} was never made, or has been synchronized already.")
    return started.pending.is_done()


def synchronize(handle: int) -> torch.Tensor | None:
    """Wait for an async call, free its handle and return its result. An unknown handle gives None."""
    started = _in_flight.get(handle)
    if started is None:
        return None
    try:
        return started.wait()
    finally:
        # After Ctrl-C the call is still in flight, and may be waited for again.
        if started.pending.is_done():
            del _in_flight[handle]


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> torch.Tensor:
    """Return the reduction of `tensor` over all ranks, by default its average. Differentiable."""
    _calls.check_process_set(process_set)
    compressed, context = compression.compress(tensor)
    reduced = _autograd.allreduce(compressed, name, (resolve(average, op), prescale_factor, postscale_factor))
    return compression.decompress(reduced, context)


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> torch.Tensor:
    """Overwrite `tensor` with its reduction over all ranks, and return it."""
    _calls.check_process_set(process_set)
    return _calls.allreduce.run(tensor, name, (resolve(average, op), prescale_factor, postscale_factor))


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    """Start `allreduce`, and return a handle for `synchronize`."""
    _calls.check_process_set(process_set)
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return _register(_calls.allreduce.start(_calls.copy(tensor), name, reduction))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    """Start `allreduce_`, and return a handle for `synchronize`."""
    _calls.check_process_set(process_set)
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return _register(_calls.allreduce.start(tensor, name, reduction))


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: object = global_process_set
) -> torch.Tensor:
    """Join all ranks' tensors along the first dimension, in which they may differ. Differentiable."""
    _calls.check_process_set(process_set)
    return _autograd.allgather(tensor, name)


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: object = global_process_set
) -> int:
    """Start `allgather`, and return a handle for `synchronize`."""
    _calls.check_process_set(process_set)
    return _register(_calls.start_allgather(tensor, name))


def broadcast(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> torch.Tensor:
    """Return the `tensor` of `root_rank`. Differentiable."""
    _calls.check_process_set(process_set)
    return _autograd.broadcast(tensor, name, root_rank)


def broadcast_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> torch.Tensor:
    """Overwrite `tensor` with that of `root_rank`, and return it."""
    _calls.check_process_set(process_set)
    return _calls.broadcast.run(tensor, name, root_rank)


def broadcast_async(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> int:
    """Start `broadcast`, and return a handle for `synchronize`."""
    _calls.check_process_set(process_set)
    return _register(_calls.broadcast.start(_calls.copy(tensor), name, root_rank))


def broadcast_async_(
    tensor: torch.Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> int:
    """Start `broadcast_`, and return a handle for `synchronize`."""
    _calls.check_process_set(process_set)
    return _register(_calls.broadcast.start(tensor, name, root_rank))


def barrier(process_set: object = global_process_set) -> None:
    """Wait until every rank has called this."""
    _calls.check_process_set(process_set)
    session().barrier()
