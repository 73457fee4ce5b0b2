"""Runs a training loop on the ranks and as one process on the joined batches, and compares the two."""

import itertools
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import horovod.torch as hvd
import torch
from torch import nn

BATCH, FEATURES = 3, 4
# A square of this side in float64 is too large to share a bucket on the CPU, and fills one on a GPU.
LARGE_SIDE = {"cpu": 260, "cuda": 1850}


@dataclass
class Run:
    """A loop asks this for all that differs between the two runs."""

    is_distributed: bool
    device: torch.device
    op: int = hvd.Average

    def layers(self, *widths: int) -> nn.Sequential:
        pairs = itertools.pairwise(widths)
        modules = [module for before, after in pairs for module in (nn.Linear(before, after), nn.Tanh())]
        return nn.Sequential(*modules).to(self.device, torch.float64)

    def mlp(self) -> nn.Sequential:
        side = LARGE_SIDE[self.device.type]
        return self.layers(FEATURES, side, side, 2)

    def batch_norm(self, features: int, **options: Any) -> nn.Module:
        kind = hvd.SyncBatchNorm if self.is_distributed else nn.BatchNorm1d
        return kind(features, **options).to(self.device, torch.float64)

    def wrap(self, optimizer: Any, names: Iterable[Any] | None = None, **options: Any) -> Any:
        if not self.is_distributed:
            return optimizer
        return hvd.DistributedOptimizer(optimizer, names, op=self.op, **options)

    def sgd(self, model: nn.Module, **options: Any) -> Any:
        return self.wrap(torch.optim.SGD(model.parameters(), 0.05, 0.9), model.named_parameters(), **options)

    def no_sync(self, optimizer: Any) -> AbstractContextManager[object]:
        return optimizer.no_sync() if self.is_distributed else nullcontext()

    def ranks(self, among: Collection[int] | None = None) -> list[int]:
        """Those whose data this process has."""
        own = [hvd.rank()] if self.is_distributed else range(hvd.size())
        return [rank for rank in own if among is None or rank in among]

    def batch(self, number: int, among: Collection[int] | None = None) -> torch.Tensor:
        generator = torch.Generator().manual_seed(number)
        everyone = torch.randn(hvd.size(), BATCH, FEATURES, generator=generator, dtype=torch.float64)
        return everyone[self.ranks(among)].flatten(0, 1).to(self.device)

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Takes a loss for each row of a batch. A rank that has none counts as zeros."""
        ranks = 1 if self.is_distributed or self.op == hvd.Sum else hvd.size()
        return losses.sum() / (BATCH * ranks)

    def loss(
        self, model: Callable[[torch.Tensor], torch.Tensor], number: int, among: Collection[int] | None = None
    ) -> torch.Tensor:
        inputs = self.batch(number, among)
        return self.mean((model(inputs) - inputs[:, :1].sin()).square().mean(1))

    def backward(
        self, model: Callable[[torch.Tensor], torch.Tensor], number: int, among: Collection[int] | None = None
    ) -> None:
        """Only the ranks `among` make the pass."""
        if self.ranks(among):
            self.loss(model, number, among).backward()


# Returns whatever must come out the same, such as a `state_dict`.
Loop = Callable[[Run], object]


def compare(loop: Loop, device: torch.device, op: int = hvd.Average, tolerance: float = 1e-9) -> None:
    results = []
    for is_distributed in (False, True):
        torch.manual_seed(0)
        results.append(loop(Run(is_distributed, device, op)))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
