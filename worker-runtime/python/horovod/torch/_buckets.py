"""Gradients that travel in one collective."""

from collections.abc import Callable, Container, Sequence

import torch
from horovod.common._calls import Request
from horovod.torch import _sparse, _streams
from horovod.torch._gradient import Gradient
from horovod.torch._reduce_config import ReduceConfig

# Waits for a collective, and returns a result for each of the bucket's gradients.
Wait = Callable[[], Sequence[torch.Tensor]]


def scale(pairs: list[tuple[torch.Tensor, float]]) -> None:
    """Multiply each tensor by its factor, in place."""
    # PyTorch 2.1 has no fused kernel for a sparse tensor.
    for tensor, factor in pairs:
        if tensor.is_sparse:
            tensor.mul_(factor)
    if dense := [pair for pair in pairs if not pair[0].is_sparse]:
        torch._foreach_mul_([tensor for tensor, _ in dense], [factor for _, factor in dense])


class Bucket:
    """Gradients that all ranks have agreed to reduce together, under one name."""

    def __init__(self, name: str, gradients: list[Gradient]) -> None:
        self.name, self.gradients = name, gradients
        self.config = gradients[0].config

    def start(self, sent: Container[Gradient], config: ReduceConfig) -> Wait:
        """Send this rank's shares of those in `sent`, and zeros for the others."""
        shares = [each.send() if each in sent else None for each in self.gradients]
        _streams.wait_for((each.stream for each in self.gradients), self.gradients[0].parameter)
        self._weigh(shares)
        return self._start(shares, config)

    def _weigh(self, shares: list[torch.Tensor | None]) -> None:
        pairs = zip(self.gradients, shares, strict=True)
        if weighed := {each: share for each, share in pairs if share is not None and each.weight != 1}:
            scale([(share, each.weight) for each, share in weighed.items()])
            for gradient in weighed:
                gradient.stamp()

    def _start(self, shares: list[torch.Tensor | None], config: ReduceConfig) -> Wait:
        raise NotImplementedError

    def _dense(self, shares: list[torch.Tensor | None]) -> list[torch.Tensor]:
        return [
            torch.zeros_like(gradient.parameter) if share is None else share.to_dense()
            for gradient, share in zip(self.gradients, shares, strict=True)
        ]


class FlatBucket(Bucket):
    """Small gradients, flattened into one tensor and copied back, since a script may keep a `.grad`."""

    def _start(self, shares: list[torch.Tensor | None], config: ReduceConfig) -> Wait:
        values = self._dense(shares)
        flat = torch._utils._flatten_dense_tensors(values)
        finish = config.start(flat, self.name)

        def wait() -> list[torch.Tensor]:
            finish()
            torch._foreach_copy_(
                values, torch._utils._unflatten_dense_tensors(_streams.record_use(flat), values)
            )
            return values

        return wait


class SingleTensorBucket(Bucket):
    """One gradient, reduced where autograd left it."""

    def _start(self, shares: list[torch.Tensor | None], config: ReduceConfig) -> Wait:
        values = self._dense(shares)
        finish = config.start(values[0], self.name)

        def wait() -> list[torch.Tensor]:
            finish()
            return values

        return wait


class SparseBucket(SingleTensorBucket):
    """One sparse gradient."""

    def _start(self, shares: list[torch.Tensor | None], config: ReduceConfig) -> Wait:
        if config.sparse_as_dense:
            wait = super()._start(shares, config)
            return lambda: [wait()[0].to_sparse(1)]
        share = self._dense(shares)[0] if shares[0] is None else shares[0]
        started = _sparse.start_allreduce(share, Request(self.name, config.process_set), config.op)
        return lambda: [started.wait()]
