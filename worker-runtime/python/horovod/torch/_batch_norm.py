"""Batch normalisation over all ranks, from PyTorch's fused kernels and one collective in each direction."""

from typing import Any, NamedTuple

import torch
from horovod.common._calls import Request
from horovod.common._reduce_ops import Sum, reduce_spec
from horovod.torch._autograd import differentiable, for_backward
from horovod.torch._dynamo import dynamo_disable
from horovod.torch.mpi_ops import allreduce_

_Pair = tuple[torch.Tensor | None, torch.Tensor | None]


class _Statistics(NamedTuple):
    """Of all ranks' batches, by channel."""

    elements: torch.Tensor
    mean: torch.Tensor
    # The inverse of the standard deviation.
    scale: torch.Tensor


def _other_axes(input: torch.Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def _moments(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count, mean and variance over all ranks. As sums, they get nothing from a rank that has joined."""
    if count := input.numel() // input.shape[1]:
        mean, variance = torch.batch_norm_update_stats(input, None, None, 0.0)
        sums = torch.stack([torch.ones_like(mean), mean, variance]).double()
        sums[2].addcmul_(sums[1], sums[1])
        sums *= count
    else:
        sums = input.new_zeros((3, input.shape[1]), dtype=torch.float64)
    counts, totals, squares = allreduce_(sums, op=Sum).unbind()
    mean = totals / counts
    return counts, mean, (squares / counts).addcmul_(mean, mean, value=-1).clamp_min_(0)


def _affine(input: torch.Tensor, mean: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """`(input - mean) * gain + shift`, in one pass."""
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, gain, shift, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def _own_sums(gradient: torch.Tensor, input: torch.Tensor, statistics: _Statistics) -> torch.Tensor:
    """Those of `gradient`, and of its product with the normalised input."""
    _, mean, scale = statistics
    if not input.numel():
        return mean.new_zeros((2, len(mean)))
    _, weighted, plain = torch.ops.aten.native_batch_norm_backward.default(
        gradient, input, torch.ones_like(mean), None, None, mean, scale, True, 0.0, [False, True, True]
    )
    return torch.stack([plain, weighted])


def _means_over_ranks(own_sums: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    (sums,) = differentiable.allreduce([own_sums], for_backward(Request(None)), reduce_spec(Sum))
    return sums / count


def _differentiable_gradient(
    gradient: torch.Tensor, normalised: torch.Tensor, gain: torch.Tensor, means: torch.Tensor
) -> torch.Tensor:
    shift, tilt = (_by_channel(each, normalised) for each in means)
    return (gradient - shift - normalised * tilt) * _by_channel(gain, normalised)


class _Normalise(torch.autograd.Function):
    """For a second derivative. It returns the scale too, so that this sees how that depends on the input."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, statistics: _Statistics) -> Any:
        count, mean, scale = statistics
        output, scale = (input - _by_channel(mean, input)) * _by_channel(scale, input), scale.clone()
        ctx.save_for_backward(output, count, scale)
        return output, scale

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, gradient: torch.Tensor, of_scale: torch.Tensor) -> Any:
        output, count, scale = ctx.saved_tensors
        axes = _other_axes(output)
        own = torch.stack([gradient.sum(axes), (gradient * output).sum(axes) + of_scale * scale])
        return _differentiable_gradient(gradient, output, scale, _means_over_ranks(own, count)), None


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *statistics: torch.Tensor
    ) -> Any:
        ctx.save_for_backward(input, weight, *statistics)
        _, mean, scale = statistics
        return _affine(input, mean, weight * scale, bias)

    @staticmethod
    @dynamo_disable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        input, weight, *saved = ctx.saved_tensors
        statistics, of_input = _Statistics(*saved), None
        count, mean, scale = statistics
        if torch.is_grad_enabled():
            normalised, scale = _Normalise.apply(input.to(mean.dtype), statistics)
            axes, gradient = _other_axes(input), gradient.to(mean.dtype)
            own = torch.stack([gradient.sum(axes), (gradient * normalised).sum(axes)])
            if ctx.needs_input_grad[0]:
                means = _means_over_ranks(own, count)
                of_input = _differentiable_gradient(gradient, normalised, weight * scale, means)
        else:
            own = _own_sums(gradient, input, statistics)
            if ctx.needs_input_grad[0]:
                gain = weight * scale
                shift, tilt = (_means_over_ranks(own, count) * -gain).unbind()
                of_input = _affine(input, mean, tilt * scale, shift).addcmul_(
                    gradient, _by_channel(gain, input)
                )
        # As views of one tensor, the parameters' gradients could not be reduced where they lie.
        return of_input, own[1].clone(), own[0].clone(), None, None, None


@dynamo_disable
def normalise_over_ranks(
    input: torch.Tensor, running: _Pair, affine: _Pair, momentum: float, eps: float
) -> torch.Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32)
    # A GPU's kernels take half precision and compute in float32. Those of the CPU would round the statistics.
    operand = input.to(dtype) if input.is_cpu else input
    count, mean, variance = _moments(operand.detach())
    for tracked, new in zip(running, (mean, variance * count / (count - 1).clamp_min_(1)), strict=True):
        if tracked is not None:
            tracked.lerp_(new.to(tracked.dtype), momentum)
    statistics = torch.stack([count, mean, (variance + eps).rsqrt_()]).to(dtype).unbind()
    weight, bias = (
        torch.full_like(statistics[0], neutral) if each is None else each.to(dtype)
        for each, neutral in zip(affine, (1, 0), strict=True)
    )
    output: torch.Tensor = _BatchNorm.apply(operand, weight, bias, *statistics)
    return output.to(input.dtype)
