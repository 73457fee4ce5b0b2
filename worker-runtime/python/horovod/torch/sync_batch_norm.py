"""Batch normalisation over the batches of all ranks."""

import torch
import torch.fx
from horovod.common._basics import is_initialized, size
from horovod.torch import _accumulation
from horovod.torch._batch_norm import normalise_over_ranks
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = ["SyncBatchNorm"]

_EXPORTED_IN_TRAINING = "A traced or exported model cannot reach the other ranks. Call model.eval() first."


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
        return normalise_over_ranks(input, (running_mean, running_var), (weight, bias), momentum, eps)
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
