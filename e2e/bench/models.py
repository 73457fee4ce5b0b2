"""The models that are trained, each with a batch for it."""

from __future__ import annotations

import functools
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpu_check.resnet import Norm
from gpu_check.workloads import CLASSES, WORKLOADS, Workload, mlp


class _Pause(torch.autograd.Function):
    """A stand-in for a layer. It takes its time without using the processor, as a GPU's layer would."""

    @staticmethod
    def forward(ctx: Any, signal: torch.Tensor, seconds: float, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.seconds, ctx.parameters = seconds, parameters
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        time.sleep(ctx.seconds)
        return gradient, None, *(torch.full_like(each, float(gradient[0, 0])) for each in ctx.parameters)


class Replay(nn.Module):
    """ResNet-50's gradients, in their order. A layer takes time in proportion to its arithmetic."""

    def __init__(self, backward_seconds: float) -> None:
        import torchvision

        super().__init__()
        self.resnet, self.backward_seconds = torchvision.models.resnet50(), backward_seconds
        self.work: list[tuple[nn.Module, int]] = []

        def count(layer: Any, inputs: object, output: torch.Tensor) -> None:
            self.work.append((layer, layer.weight.numel() * output[0, 0].numel()))

        layers = (layer for layer in self.resnet.modules() if hasattr(layer, "weight"))
        hooks = [layer.register_forward_hook(count) for layer in layers]
        with torch.no_grad():
            self.resnet.eval()(torch.zeros(1, 3, 224, 224))
        for hook in hooks:
            hook.remove()

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        time.sleep(self.backward_seconds / 2)
        total = sum(work for _, work in self.work)
        for layer, work in self.work:
            signal = _Pause.apply(signal, self.backward_seconds * work / total, *layer.parameters())
        return signal


def build(name: str, argument: float, batch_norm: Norm) -> Workload:
    if name == "replay":
        return Workload(Replay(argument), (32, CLASSES))
    return mlp(16, 16) if name == "tiny" else WORKLOADS[name](batch_norm)


def classifier() -> Workload:
    """For Fashion-MNIST. Its gradients take 2.6 MiB."""
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, CLASSES)
    return Workload(
        nn.Sequential(*layers), (64, 784), functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9)
    )


def fashion_mnist(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The training images as rows, and their labels (Zalando Research, MIT licence)."""
    from torchvision.datasets import FashionMNIST

    data = FashionMNIST(folder)
    return (data.data.flatten(1) / 255 - 0.29) / 0.35, data.targets
