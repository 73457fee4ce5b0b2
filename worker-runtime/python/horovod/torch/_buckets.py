"""Gradients that travel in one collective."""

from collections.abc import Callable, Container, Sequence

import torch
from horovod.common._calls import Request
from horovod.torch import _sparse, _streams
from horovod.torch._gradient import Gradient
from horovod.torch._transport import Transport

# Waits for a collective, and returns a result for each of the bucket's gradients.
Wait = Callable[[], Sequence[torch.Tensor]]


class Bucket:
    """The ranks have agreed on its name and members."""

    def __init__(self, name: str, gradients: list[Gradient]) -> None:
        self.name, self.gradients = name, gradients
        self.transport = gradients[0].transport

    def start(self, sent: Container[Gradient], transport: Transport) -> Wait:
        """Send this rank's shares of those in `sent`, and zeros for the others."""
        shares = [each.send() if each in sent else None for each in self.gradients]
        _streams.wait_for((each.stream for each in self.gradients), self.gradients[0].parameter)
        return self._start(shares, transport)

    def _start(self, shares: list[torch.Tensor | None], transport: Transport) -> Wait:
        raise NotImplementedError

    def _dense(self, shares: list[torch.Tensor | None]) -> list[torch.Tensor]:
        return [
            torch.zeros_like(gradient.parameter) if share is None else share.to_dense()
            for gradient, share in zip(self.gradients, shares, strict=True)
        ]


class FlatBucket(Bucket):
    """Small gradients. They are copied back out, because a script may keep a `.grad` past its step."""

    def _start(self, shares: list[torch.Tensor | None], transport: Transport) -> Wait:
        values = self._dense(shares)
        flat = torch._utils._flatten_dense_tensors(values)
        finish = transport.start(flat, self.name)

        def wait() -> list[torch.Tensor]:
            finish()
            torch._foreach_copy_(values, torch._utils._unflatten_dense_tensors(_streams.borrow(flat), values))
            return values

        return wait


class LoneBucket(Bucket):
    """One gradient, reduced where autograd left it."""

    def _start(self, shares: list[torch.Tensor | None], transport: Transport) -> Wait:
        values = self._dense(shares)
        finish = transport.start(values[0], self.name)

        def wait() -> list[torch.Tensor]:
            finish()
            return values

        return wait


class SparseBucket(LoneBucket):
    """One sparse gradient."""

    def _start(self, shares: list[torch.Tensor | None], transport: Transport) -> Wait:
        if transport.sparse_as_dense:
            wait = super()._start(shares, transport)
            return lambda: [wait()[0].to_sparse(1)]
        share = self._dense(shares)[0] if shares[0] is None else shares[0]
        started = _sparse.start_allreduce(share, Request(self.name, transport.process_set), transport.op)
        return lambda: [started.wait()]
