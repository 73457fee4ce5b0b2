"""The collectives' gradients, as Horovod defines them. Each backward pass is itself a collective."""

from typing import Any

import torch
from horovod.common._basics import rank
from horovod.common._reduce_ops import Average
from horovod.torch import _calls


def _average(gradient: torch.Tensor) -> torch.Tensor:
    return allreduce(gradient, None, (Average, 1.0, 1.0))


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, name: str | None, reduction: _calls.Reduction
    ) -> torch.Tensor:
        ctx.reduction = reduction
        return _calls.allreduce.run(_calls.copy(tensor), name, reduction)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return allreduce(gradient, None, ctx.reduction), None, None


class _Allgather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None) -> torch.Tensor:
        ctx.shape = tensor.shape
        return _calls.allgather(tensor, name)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        rows = _calls.allgather(torch.tensor([ctx.shape[0]], device="cpu"), None)
        return _average(gradient).narrow(0, int(rows[: rank()].sum()), ctx.shape[0]), None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None, root_rank: int) -> torch.Tensor:
        ctx.root_rank = root_rank
        return _calls.broadcast.run(_calls.copy(tensor), name, root_rank)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        averaged = _average(gradient)
        return (averaged if rank() == ctx.root_rank else torch.zeros_like(averaged)), None, None


def allreduce(tensor: torch.Tensor, name: str | None, reduction: _calls.Reduction) -> torch.Tensor:
    result: torch.Tensor = _Allreduce.apply(tensor, name, reduction)
    return result


def allgather(tensor: torch.Tensor, name: str | None) -> torch.Tensor:
    result: torch.Tensor = _Allgather.apply(tensor, name)
    return result


def broadcast(tensor: torch.Tensor, name: str | None, root_rank: int) -> torch.Tensor:
    result: torch.Tensor = _Broadcast.apply(tensor, name, root_rank)
    return result
