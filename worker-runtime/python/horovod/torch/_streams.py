"""Orders work on gradients that a model computes on several CUDA streams."""

from collections.abc import Iterable

import torch

_known: "dict[tuple[int, int], torch.cuda.Stream]" = {}


def current(tensor: torch.Tensor) -> "torch.cuda.Stream | None":
    if not tensor.is_cuda:
        return None
    # Making the stream's object takes microseconds, which each gradient's hook would pay.
    device = tensor.get_device()
    if (key := (device, torch._C._cuda_getCurrentRawStream(device))) not in _known:
        _known[key] = torch.cuda.current_stream(device)
    return _known[key]


def is_capturing() -> bool:
    """Whether the current stream is being captured in a CUDA graph, so that nothing can be read from it."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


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
