"""Copies many tensors in a few calls."""

import sys
from collections.abc import Iterable, Sequence

import torch
from horovod.torch._calls import host_tensors

# PyTorch's threads share a copy of more than this.
_MAX_SERIAL_BYTES = 1 << 20


def copy_on_host(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[int]:
    """Copy the pairs that are contiguous, alike and in host memory. Returns the indices of the others."""
    limit = sys.maxsize if torch.get_num_threads() == 1 else _MAX_SERIAL_BYTES
    return host_tensors.copy(targets, sources, limit)


def copy_by_kernels(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair is a target and its source. A GPU has one kernel for a list of one type and equal strides."""
    groups: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in pairs:
        kind = target.dtype, target.device, target.stride() == source.stride()
        targets, sources = groups.setdefault(kind, ([], []))
        targets.append(target)
        sources.append(source)
    with torch.no_grad():
        for targets, sources in groups.values():
            torch._foreach_copy_(targets, sources)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    left = copy_on_host(targets, sources) if targets[0].is_cpu else range(len(targets))
    copy_by_kernels((targets[index], sources[index]) for index in left)


def views_of(flat: torch.Tensor, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    """One after another, from its start."""
    counts = [shape.numel() for shape in shapes]
    return [part.view(shape) for part, shape in zip(flat[: sum(counts)].split(counts), shapes, strict=True)]
