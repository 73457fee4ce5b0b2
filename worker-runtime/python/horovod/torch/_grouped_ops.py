"""Collectives on several tensors at once. A group becomes ready as a whole."""

from collections.abc import Sequence

import torch
from horovod.common._reduce_ops import Average, resolve
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import _autograd, _calls
from horovod.torch._calls import Request
from horovod.torch._handles import register
from horovod.torch.compression import Compression, Compressor


def grouped_allreduce(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`allreduce` of each tensor. Differentiable."""
    packed, reduction = (
        [*map(compression.compress, tensors)],
        (resolve(average, op), prescale_factor, postscale_factor),
    )
    results = _autograd.allreduce(
        [each for each, _ in packed], Request(name, process_set, "grouped_"), reduction
    )
    return [
        compression.decompress(result, context) for result, (_, context) in zip(results, packed, strict=True)
    ]


def grouped_allreduce_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[torch.Tensor, ...]:
    """`allreduce_` of each tensor."""
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return _calls.start_allreduce(
        tensors, Request(name, process_set, "grouped_"), reduction, wait=True
    ).wait()


def grouped_allreduce_async(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce`, and return a handle for `synchronize`."""
    copies = [*map(_calls.copy, tensors)]
    return grouped_allreduce_async_(copies, average, name, op, prescale_factor, postscale_factor, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start `grouped_allreduce_`, and return a handle for `synchronize`."""
    reduction = resolve(average, op), prescale_factor, postscale_factor
    return register(_calls.start_allreduce(tensors, Request(name, process_set, "grouped_"), reduction))


def grouped_allgather(
    tensors: Sequence[torch.Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[torch.Tensor, ...]:
    """`allgather` of each tensor. Differentiable."""
    return _autograd.allgather(tensors, Request(name, process_set, "grouped_"))


def grouped_allgather_async(
    tensors: Sequence[torch.Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start `grouped_allgather`, and return a handle for `synchronize`."""
    return register(_calls.start_allgather(tensors, Request(name, process_set, "grouped_")))


def grouped_reducescatter(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """`reducescatter` of each tensor. Differentiable."""
    packed, request = [*map(compression.compress, tensors)], Request(name, process_set, "grouped_")
    results = _autograd.reducescatter(
        [each for each, _ in packed], request, (op, prescale_factor, postscale_factor)
    )
    return [
        compression.decompress(result, context) for result, (_, context) in zip(results, packed, strict=True)
    ]


def grouped_reducescatter_async(
    tensors: Sequence[torch.Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start `grouped_reducescatter`, and return a handle for `synchronize`."""
    request = Request(name, process_set, "grouped_")
    return register(_calls.start_reducescatter(tensors, request, (op, prescale_factor, postscale_factor)))
