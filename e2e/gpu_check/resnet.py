"""ResNets, so that the check and the benchmarks need no torchvision."""

from collections.abc import Callable

import torch
from torch import nn

Norm = Callable[[int], nn.Module]


def _convolution(norm: Norm, inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm(outputs))


class _Block(nn.Module):
    def __init__(self, norm: Norm, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        if is_bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        steps = [step for shape in shapes for step in (_convolution(norm, *shape), nn.ReLU())]
        self.body = nn.Sequential(*steps[:-1])
        is_same = inputs == self.outputs
        self.bypass = nn.Identity() if is_same else _convolution(norm, inputs, self.outputs, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.bypass(images))


def _resnet(norm: Norm, depths: list[int], is_bottleneck: bool) -> nn.Module:
    layers, inputs = [_convolution(norm, 3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            block = _Block(norm, inputs, 64 << stage, 2 if number == 0 and stage else 1, is_bottleneck)
            layers.append(block)
            inputs = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def resnet18(norm: Norm = nn.BatchNorm2d) -> nn.Module:
    return _resnet(norm, [2, 2, 2, 2], is_bottleneck=False)


def resnet50() -> nn.Module:
    return _resnet(nn.BatchNorm2d, [3, 4, 6, 3], is_bottleneck=True)
