"""Orders work on gradients that a model computes on several CUDA streams."""

from collections.abc import Iterable

import torch


def current(tensor: torch.Tensor) -> "torch.cuda.Stream | None":
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def wait_for(streams: Iterable["torch.cuda.Stream | None"], tensor: torch.Tensor) -> None:
    """Have the current stream of the device of `tensor` wait for what `streams` hold so far."""
    if (own := current(tensor)) is not None:
        for stream in set(streams):
            if stream is not None and stream != own:
                own.wait_stream(stream)


def record_use(tensor: torch.Tensor) -> torch.Tensor:
    """Keep the stream that allocated `tensor` from reusing its memory while the current one reads it."""
    if tensor.is_cuda and tensor.layout is torch.strided:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
