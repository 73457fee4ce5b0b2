"""Copies of a `state_dict`, in memory and in a checkpoint."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from horovod._roundel import flag
from horovod.common._serialization import HostBytes, PackedTensor, Part, TensorCodec
from horovod.torch._objects import is_plain_tensor


@dataclass(frozen=True)
class OffloadedTensor:
    """A tensor whose copy waits in host memory."""

    data: torch.Tensor
    device: torch.device


def _map(value: Any, old: Any, on_tensor: Callable[[Any, Any], Any]) -> Any:
    if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        # A lazy module's tensor has no value yet, and keeps the one that it gets.
        return value
    if isinstance(value, OffloadedTensor) or (isinstance(value, torch.Tensor) and not value.is_sparse):
        return on_tensor(value, old)
    if isinstance(value, dict):
        # A module's state has its version in an attribute, which `copy` keeps.
        result, known = copy.copy(value), old if isinstance(old, dict) else {}
        result.update({key: _map(item, known.get(key), on_tensor) for key, item in value.items()})
        return result
    return copy.deepcopy(value)


def take(value: Any, old: Any, off_gpu: bool = False) -> Any:
    """A deep copy that reuses the tensors of the `old` one, so that a commit allocates nothing."""
    on_host = flag("ROUNDEL_HOST_SNAPSHOTS")

    def copy_tensor(tensor: torch.Tensor, old: Any) -> Any:
        tensor = tensor.detach()
        data, device = (
            (old.data, old.device) if isinstance(old, OffloadedTensor | torch.Tensor) else (None, None)
        )
        if data is not None and (data.shape, data.dtype, device) == (
            tensor.shape,
            tensor.dtype,
            tensor.device,
        ):
            data.copy_(tensor)
            return old
        try:
            return _offload(tensor) if on_host or (off_gpu and not tensor.is_cpu) else tensor.clone()
        except torch.cuda.OutOfMemoryError:
            return _offload(tensor)

    return _map(value, old, copy_tensor)


def _offload(tensor: torch.Tensor) -> OffloadedTensor:
    return OffloadedTensor(
        torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor), tensor.device
    )


def clone(snapshot: Any) -> Any:
    """A copy of a snapshot, for a `load_state_dict` that keeps the tensors it is given."""
    return _map(
        snapshot,
        None,
        lambda each, _: (
            each.data.to(each.device, copy=True) if isinstance(each, OffloadedTensor) else each.clone()
        ),
    )


def view(snapshot: Any) -> Any:
    """A snapshot's own tensors, for a `load_state_dict` that copies from them."""
    return _map(snapshot, None, lambda each, _: each.data if isinstance(each, OffloadedTensor) else each)


def _side_stream(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """A stream of its own, since a checkpoint must be saved while the training stream may hang."""
    return torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext()


def non_finite(snapshot: Any, path: str, may_be_infinite: Callable[[str], bool]) -> Iterator[str]:
    """The paths of the tensors that hold a NaN, or an inf where they may not."""
    if isinstance(snapshot, dict):
        for key, each in snapshot.items():
            yield from non_finite(each, f"{path}.{key}", may_be_infinite)
        return
    tensor = snapshot.data if isinstance(snapshot, OffloadedTensor) else snapshot
    # PyTorch has no arithmetic for float8.
    if (
        is_plain_tensor(tensor)
        and tensor.is_floating_point()
        and tensor.element_size() > 1
        and tensor.numel()
    ):
        # Unlike `isfinite`, this needs no memory beside the tensor.
        with _side_stream(tensor):
            bounds = torch.stack(tensor.aminmax()).cpu()
        if bounds.isnan().any() or not (bounds.isfinite().all() or may_be_infinite(path)):
            yield path


class TorchCodec(TensorCodec):
    def __init__(self, to_devices: bool) -> None:
        self._to_devices = to_devices

    def pack(self, value: object) -> PackedTensor | None:
        tensor = value.data if isinstance(value, OffloadedTensor) else value
        if type(tensor) is not torch.Tensor:
            return None
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.requires_grad:
            return None
        # In the order of its memory, which spares a copy and keeps a layout such as channels-last.
        order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
        ordered, length = tensor.permute(order), tensor.numel() * tensor.element_size()

        def fetch() -> HostBytes:
            with _side_stream(ordered):
                on_host = ordered.cpu().resolve_conj().resolve_neg().contiguous()
            return HostBytes(owner=on_host, address=on_host.data_ptr(), length=length)

        dtype = str(tensor.dtype).removeprefix("torch.")
        device, is_offloaded = (
            (value.device, True) if isinstance(value, OffloadedTensor) else (tensor.device, False)
        )
        description = "torch", dtype, list(ordered.shape), order, device.type, is_offloaded
        return PackedTensor(description, Part(length, fetch))

    def unpack(self, description: tuple[Any, ...], data: bytearray) -> object:
        _, dtype_name, shape, order, device, is_offloaded = description
        dtype = getattr(torch, dtype_name)
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        tensor = flat.view(shape).permute([order.index(dimension) for dimension in range(len(order))])
        if not self._to_devices:
            return tensor
        # A GPU's number is not kept, since the rank that resumes has its own.
        device = device if device != "cuda" or torch.cuda.is_available() else "cpu"
        return OffloadedTensor(tensor, torch.device(device)) if is_offloaded else tensor.to(device)
