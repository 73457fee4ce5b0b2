"""The collectives' gradients, as Horovod defines them. Each backward pass is itself a collective."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from horovod._roundel import ReduceOp, ReduceSpec
from horovod.common._basics import rank
from horovod.common._calls import BlockingCalls, Request
from horovod.common._deadlocks import BACKWARD
from horovod.torch._calls import calls
from horovod.torch._dynamo import dynamo_disable

_plain = BlockingCalls(calls)
_AVERAGE = ReduceSpec(ReduceOp.Average)


def for_backward(request: Request) -> Request:
    """The request under which the gradient of `request` is computed.

    It matches only other backward passes, so a rank that skips its pass gets an error and no wrong sum.
    """
    if request.name == BACKWARD or threading.current_thread() is threading.main_thread():
        return Request(BACKWARD, request.process_set)
    return request._replace(name=request.name and f"{request.name}.grad")


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, spec: ReduceSpec, *tensors: torch.Tensor) -> Any:
        ctx.arguments = for_backward(request), spec
        return _plain.allreduce(tensors, request, spec)

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *differentiable.allreduce(gradients, *ctx.arguments)


class _Allgather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *tensors: torch.Tensor) -> Any:
        ctx.request = for_backward(request)
        ctx.rows = [len(tensor) if tensor.dim() else 0 for tensor in tensors]
        return _plain.allgather(tensors, request)

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (rows,) = differentiable.allgather([torch.tensor([ctx.rows], device="cpu")], ctx.request)
        starts = rows[: ctx.request.process_set.rank()].sum(0).tolist()
        parts = zip(differentiable.allreduce(gradients, ctx.request, _AVERAGE), starts, ctx.rows, strict=True)
        return None, *(gradient.narrow(0, start, length) for gradient, start, length in parts)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, root_rank: int, tensor: torch.Tensor) -> torch.Tensor:
        ctx.request, ctx.root_rank = for_backward(request), root_rank
        return _plain.broadcast(tensor, request, root_rank)

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (averaged,) = differentiable.allreduce([gradient], ctx.request, _AVERAGE)
        return None, None, averaged if rank() == ctx.root_rank else torch.zeros_like(averaged)


class _Alltoall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, splits: Any, tensor: torch.Tensor) -> Any:
        output, received = _plain.alltoall(tensor, splits, request)
        ctx.request, ctx.received, ctx.shape = for_backward(request), received, tensor.shape
        ctx.mark_non_differentiable(received)
        return output, received

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, gradient: torch.Tensor, _: object) -> Any:
        returned, _ = differentiable.alltoall(gradient, ctx.received, ctx.request)
        unsent = returned.new_zeros((ctx.shape[0] - len(returned), *ctx.shape[1:]))
        return None, None, torch.cat([returned, unsent])


class _Reducescatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, spec: ReduceSpec, *tensors: torch.Tensor) -> Any:
        results = _plain.reducescatter(tensors, request, spec)
        ranks = len(request.process_set.ranks) if spec.op == ReduceOp.Sum else 1
        ctx.request = for_backward(request)
        ctx.factor = spec.prescale * spec.postscale * ranks
        return results

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return (
            None,
            None,
            *differentiable.allgather([gradient * ctx.factor for gradient in gradients], ctx.request),
        )


class _Differentiable(BlockingCalls[torch.Tensor]):
    def allreduce(
        self, tensors: Sequence[torch.Tensor], request: Request, spec: ReduceSpec
    ) -> tuple[torch.Tensor, ...]:
        return tuple(_Allreduce.apply(request, spec, *tensors))

    def allgather(self, tensors: Sequence[torch.Tensor], request: Request) -> tuple[torch.Tensor, ...]:
        return tuple(_Allgather.apply(request, *tensors))

    def broadcast(self, tensor: torch.Tensor, request: Request, root_rank: int) -> torch.Tensor:
        result: torch.Tensor = _Broadcast.apply(request, root_rank, tensor)
        return result

    def alltoall(
        self, tensor: torch.Tensor, splits: Any, request: Request
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output, received = _Alltoall.apply(request, splits, tensor)
        return output, received

    def reducescatter(
        self, tensors: Sequence[torch.Tensor], request: Request, spec: ReduceSpec
    ) -> tuple[torch.Tensor, ...]:
        return tuple(_Reducescatter.apply(request, spec, *tensors))


differentiable = _Differentiable(calls)
