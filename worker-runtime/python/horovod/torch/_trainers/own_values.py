"""What each rank has for itself under any trainer: random generators, small buffers and metrics."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from horovod.common._generators import Generator, TorchGpus, global_generators

# Batch norm's statistics are far smaller. Larger buffers are taken to be the same on all ranks.
_MAX_BUFFER_BYTES = 1 << 20


def _generators() -> dict[str, Generator]:
    found = global_generators()
    if torch.cuda.is_initialized():
        found["cuda"] = TorchGpus(torch.cuda.current_device())
    return found


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that are not persistent are caches, which may change their shape."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
        and name not in module._non_persistent_buffers_set
        and buffer.nbytes <= _MAX_BUFFER_BYTES
    }


def _metrics(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    if torchmetrics := sys.modules.get("torchmetrics"):
        yield from (pair for pair in model.named_modules() if isinstance(pair[1], torchmetrics.Metric))


def read(model: torch.nn.Module) -> dict[str, Any]:
    return {
        "generators": {name: each.read() for name, each in _generators().items()},
        "buffers": _buffers(model),
        "metrics": {
            name: {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
            for name, metric in _metrics(model)
        },
    }


def write(model: torch.nn.Module, saved: dict[str, Any], new_rank: int | None) -> None:
    """A `new_rank` has had no values, and is given another's. It must not draw the same numbers."""
    for name, generator in _generators().items():
        if (state := saved["generators"].get(name)) is None:
            continue
        if new_rank is None:
            generator.write(state)
        else:
            generator.seed_from(b"%d " % new_rank, state)
    with torch.no_grad():
        for name, buffer in _buffers(model).items():
            if name in saved["buffers"] and saved["buffers"][name].shape == buffer.shape:
                buffer.copy_(saved["buffers"][name])
    for name, metric in _metrics(model):
        for key, value in copy.deepcopy(saved["metrics"].get(name, {})).items():
            setattr(metric, key, value)
        # That moves the values to the metric's device.
        metric.to(metric.device)
