"""Batch normalisation over the batches of all ranks."""

from typing import Any

import torch
import torch.fx
from horovod.common._basics import is_initialized, size
from horovod.common._calls import Request
from horovod.common._reduce_ops import Sum, reduce_spec
from horovod.torch import _accumulation
from horovod.torch._autograd import differentiable, for_backward
from horovod.torch._dynamo import dynamo_disable
from horovod.torch.mpi_ops import allreduce_
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = ["SyncBatchNorm"]

_EXPORTED_IN_TRAINING = "A traced or exported model cannot reach the other ranks. Call model.eval() first."


def _other_axes(input: torch.Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _statistics(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count, mean and variance over all ranks. As sums, they get nothing from a rank that has joined."""
    count = input.numel() // input.shape[1]
    sums = input.new_zeros((3, input.shape[1]), dtype=torch.float64)
    if count:
        variance, mean = (each.double() for each in torch.var_mean(input, _other_axes(input), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count
    counts, totals, squares = allreduce_(sums, op=Sum)
    mean = totals / counts
    return counts[0], mean, (squares / counts - mean * mean).clamp_min(0)


class _Normalise(torch.autograd.Function):
    """It returns the scale too, so that a second derivative sees how that depends on the input."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, count: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor
    ) -> Any:
        output, scale = (input - _by_channel(mean, input)) * _by_channel(scale, input), scale.clone()
        ctx.save_for_backward(output, count, scale)
        ctx.request = for_backward(Request(None))
        return output, scale

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, gradient: torch.Tensor, of_scale: torch.Tensor) -> Any:
        output, count, scale = ctx.saved_tensors
        axes = _other_axes(output)
        own = torch.stack([gradient.sum(axes), (gradient * output).sum(axes) + of_scale * scale])
        (sums,) = differentiable.allreduce([own], ctx.request, reduce_spec(Sum))
        shift, tilt = (_by_channel(each, output) for each in sums / count)
        return (gradient - shift - output * tilt) * _by_channel(scale, output), None, None, None


@dynamo_disable
def _normalise_over_ranks(
    input: torch.Tensor,
    running: tuple[torch.Tensor | None, torch.Tensor | None],
    affine: tuple[torch.Tensor | None, torch.Tensor | None],
    momentum: float,
    eps: float,
) -> torch.Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = _statistics(wide.detach())
    for tracked, new in zip(running, (mean, variance * count / (count - 1).clamp_min(1)), strict=True):
        if tracked is not None:
            tracked.lerp_(new.to(tracked.dtype), momentum)
    normalised, _ = _Normalise.apply(
        wide, *(each.to(wide.dtype) for each in (count, mean, (variance + eps).rsqrt()))
    )
    weight, bias = affine
    # The backward pass needs `normalised`, and the next layer may work in place.
    output: torch.Tensor = normalised.clone() if weight is None else normalised * _by_channel(weight, input)
    return (output if bias is None else output + _by_channel(bias, input)).to(input.dtype)


def _is_exporting() -> bool:
    is_tracing: bool = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return is_tracing or getattr(torch.compiler, "is_exporting", bool)()


def _checked(input: torch.Tensor) -> torch.Tensor:
    if input.dim() < 2:
        raise ValueError(f"SyncBatchNorm needs an input of at least 2 dimensions, not {input.dim()}.")
    return input


def _batch_statistics_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    batches: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> torch.Tensor:
    if batches is not None:
        batches.add_(1)
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / float(batches)
    # Which micro-batches of `GlobalBatches` run at one time depends on the size, so each stands alone.
    has_peers = is_initialized() and size() > 1 and not _accumulation.is_open
    if has_peers and training and _is_exporting():
        raise RuntimeError(_EXPORTED_IN_TRAINING)
    if has_peers and not _is_exporting():
        return _normalise_over_ranks(input, (running_mean, running_var), (weight, bias), momentum, eps)
    return torch.nn.functional.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)


# torch.fx cannot follow a branch on a tensor, so it keeps each of these as one node.
torch.fx.wrap("_checked")
torch.fx.wrap("_batch_statistics_norm")


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation with the statistics of all ranks' batches, which may differ in size.

    In eval mode it is an ordinary batch norm, which needs no `init` and can be exported.

    Args:
        num_features: The size of the input's second dimension.
        eps: Added to the variance, to keep the division finite.
        momentum: The weight of a batch in the running statistics. With None they are a plain average.
        affine: Whether the layer learns a scale and a shift.
        track_running_stats: Whether it keeps running statistics for eval mode.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input = _checked(input)
        if self.training:
            return self._with_batch_statistics(input)
        if self.running_mean is None and not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._with_batch_statistics(input)
        return torch.nn.functional.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.running_mean is None,
            0.0,
            self.eps,
        )

    @torch.jit.unused
    def _with_batch_statistics(self, input: torch.Tensor) -> torch.Tensor:
        """TorchScript cannot hold a collective, so a scripted layer raises in training."""
        tracked = self.running_mean, self.running_var, self.num_batches_tracked
        if not (self.training and self.track_running_stats):
            tracked = None, None, None
        return _batch_statistics_norm(
            input, *tracked, self.weight, self.bias, self.training, self.momentum, self.eps
        )
