"""Collectives on PyTorch tensors.

Calls with equal names meet, in whatever order the ranks make them. Calls with no name meet in the
order in which they are made. Leave a tensor alone while an in-place call on it is in flight.
"""

from typing import Any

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
from horovod.common._build import cuda_built, nccl_built
from horovod.common._reduce_ops import Average, Max, Min, Product, Sum, resolve
from horovod.common.process_sets import ProcessSet, _label, global_process_set
from horovod.torch import _autograd, _calls
from horovod.torch._calls import Request
from horovod.torch._grouped_ops import (
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
)
from horovod.torch._handles import poll, synchronize
from horovod.torch._handles import register as _register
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
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "shutdown",
    "size",
    "synchronize",
]


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the reduction of `tensor` over all ranks, by default its average. Differentiable."""
    compressed, context = compression.compress(tensor)
    reduction = resolve(average, op), prescale_factor, postscale_factor
    (reduced,) = _autograd.allreduce([compressed], Request(name, process_set), reduction)
    return compression.decompress(reduced, context)


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrite `tensor` with its reduction over all ranks, and return it."""
    return _calls.allreduce.run(
        tensor, name, (resolve(average, op), prescale_factor, postscale_factor), process_set
    )


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce`, and return a handle for `synchronize`."""
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return _register(_calls.allreduce.start(_calls.copy(tensor), name, reduction, process_set))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `allreduce_`, and return a handle for `synchronize`."""
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return _register(_calls.allreduce.start(tensor, name, reduction, process_set))


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Join all ranks' tensors along the first dimension, in which they may differ. Differentiable."""
    return _autograd.allgather([tensor], Request(name, process_set))[0]


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `allgather`, and return a handle for `synchronize`."""
    return _register(_calls.only(_calls.start_allgather([tensor], Request(name, process_set))))


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the `tensor` of `root_rank`. Differentiable."""
    return _autograd.broadcast(tensor, Request(name, process_set), root_rank)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrite `tensor` with that of `root_rank`, and return it."""
    return _calls.broadcast.run(tensor, name, root_rank, process_set)


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast`, and return a handle for `synchronize`."""
    return _register(_calls.broadcast.start(_calls.copy(tensor), name, root_rank, process_set))


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `broadcast_`, and return a handle for `synchronize`."""
    return _register(_calls.broadcast.start(tensor, name, root_rank, process_set))


def alltoall(
    tensor: torch.Tensor,
    splits: _calls.Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to rank i, or equally many to each, and join what arrives. Differentiable.

    With `splits`, it also returns how many rows came from each rank.
    """
    output, received = _autograd.alltoall(tensor, splits, Request(name, process_set))
    return output if splits is None else (output, received)


def alltoall_async(
    tensor: torch.Tensor,
    splits: _calls.Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `alltoall`. `synchronize` returns the output and the rows that came from each rank."""
    return _register(_calls.start_alltoall(tensor, splits, Request(name, process_set)))


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Return this rank's share of the rows of the reduction. Differentiable."""
    compressed, context = compression.compress(tensor)
    (share,) = _autograd.reducescatter(
        [compressed], Request(name, process_set), (op, prescale_factor, postscale_factor)
    )
    return compression.decompress(share, context)


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `reducescatter`, and return a handle for `synchronize`."""
    reduction = op, prescale_factor, postscale_factor
    return _register(_calls.only(_calls.start_reducescatter([tensor], Request(name, process_set), reduction)))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called this."""
    session().barrier(_label("barrier", None, process_set)[1])
