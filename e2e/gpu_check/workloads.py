"""The models on which Roundel races DDP, here and in the benchmarks. Horovod's environment has Python 3.9."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from gpu_check.resnet import Norm, resnet18

CLASSES = 10


def sgd(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-3)


def _fused_adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


class Workload(NamedTuple):
    model: nn.Module
    batch_shape: tuple[int, ...]
    optimizer_for: Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer] = sgd
    is_compiled: bool = False

    def optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer_for([each for each in self.model.parameters() if each.requires_grad])


def mlp(width: int = 2048, inputs: int = 784) -> Workload:
    hidden = [nn.Sequential(nn.Linear(before, width), nn.ReLU()) for before in [inputs, width, width]]
    return Workload(nn.Sequential(*hidden, nn.Linear(width, CLASSES)), (32, inputs))


def _encoder(layers: int, width: int) -> nn.Sequential:
    """Its output has a score for each position and feature, so it needs no head."""
    layer = functools.partial(nn.TransformerEncoderLayer, width, 4, 4 * width, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(layers)), nn.Flatten())


def transformer() -> Workload:
    return Workload(_encoder(24, 128), (2, 16, 128), _fused_adamw)


def compiled_transformer() -> Workload:
    return Workload(_encoder(6, 256), (2, 16, 256), _fused_adamw, is_compiled=True)


class _Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.frozen(inputs) + self.up(self.down(inputs))
        return outputs


def lora() -> Workload:
    model = _encoder(24, 128).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            for name in "linear1", "linear2":
                setattr(layer, name, _Adapted(getattr(layer, name), 16))
    return Workload(model, (2, 16, 128), _fused_adamw)


# Each takes the synchronized batch norm of the library that trains it.
WORKLOADS: dict[str, Callable[[Norm], Workload]] = {
    "MLP": lambda _: mlp(),
    "transformer": lambda _: transformer(),
    "ResNet-18": lambda _: Workload(resnet18(), (8, 3, 32, 32)),
    "ResNet-18, `SyncBatchNorm`": lambda norm: Workload(resnet18(norm), (8, 3, 32, 32)),
    "LoRA": lambda _: lora(),
    "`torch.compile`": lambda _: compiled_transformer(),
}
