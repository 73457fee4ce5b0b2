"""Brings a commit's tensors from a GPU to the host, while training goes on or hangs."""

import functools
import threading

import torch
from horovod.torch.elastic._snapshot import side_stream

_STAGING_BYTES = 32 << 20
_staging_lock = threading.Lock()


@functools.cache
def staging_buffer() -> torch.Tensor:
    """A copy to pageable memory would hold the driver up. Call it early: pinning may wait for the GPU."""
    with torch.inference_mode(False):
        return torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def _bytes_in_memory_order(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def copy_through(staging: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A copy in pageable memory. Each piece is waited for on the current stream."""
    result = torch.empty_like(tensor, device="cpu")
    if result.stride() != tensor.stride() or tensor.is_conj() or tensor.is_neg():
        return result.copy_(tensor)
    targets, sources = (_bytes_in_memory_order(each).split(len(staging)) for each in (result, tensor))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(staging[: len(source)].copy_(source))
    return result


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda:
        return tensor.cpu()
    with _staging_lock, side_stream(tensor):
        return copy_through(staging_buffer(), tensor)
