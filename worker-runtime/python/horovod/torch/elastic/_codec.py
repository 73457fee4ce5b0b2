"""PyTorch's tensors and other ordinary values in a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from horovod.common._serialization import (
    TORCH_TENSOR,
    HostBytes,
    LoadedTensor,
    Packed,
    Region,
    TensorCodec,
    Writer,
    pack_elements,
)
from horovod.common._value_kinds import Kind, Pieces
from horovod.torch._objects import is_plain_tensor
from horovod.torch.elastic._download import to_host
from horovod.torch.elastic._shards import Targets
from horovod.torch.elastic._snapshot import OffloadedTensor, Shard
from torch.optim.swa_utils import SWALR

# A stock scheduler has these in its `state_dict`.
_FUNCTIONS = {"SWALR.cos": SWALR._cosine_anneal, "SWALR.linear": SWALR._linear_anneal}


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_of(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise TypeError(f"this release of PyTorch has no type {name}")
    return dtype


def _usable(device: str) -> torch.device:
    """A GPU's number is not kept, since the rank that resumes has its own."""
    return torch.device(device if device != "cuda" or torch.cuda.is_available() else "cpu")


def _make_generator(state: torch.Tensor, device: str) -> torch.Generator | torch.Tensor:
    """Where there is no GPU, its generator stays a state, so that the weights still load."""
    return torch.Generator(device).set_state(state) if _usable(device).type == device else state


def _take_sparse_apart(tensor: torch.Tensor) -> Pieces | None:
    if tensor.layout is not torch.sparse_coo or tensor.requires_grad:
        return None
    details = {"indices": tensor._indices(), "shape": [*tensor.shape], "coalesced": tensor.is_coalesced()}
    return tensor._values(), details


def _make_sparse(values: torch.Tensor, indices: torch.Tensor, shape: list[int], coalesced: bool) -> Any:
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor.coalesce() if coalesced else tensor


def _take_function_apart(function: object) -> Pieces | None:
    return next(((name, {}) for name, each in _FUNCTIONS.items() if each is function), None)


_KINDS = [
    Kind("torch.dtype", (torch.dtype,), str, lambda value: (_dtype_name(value), {}), _dtype_of),
    Kind("torch.Size", (torch.Size,), list, lambda value: ([*value], {}), torch.Size),
    Kind("torch.device", (torch.device,), str, lambda value: (str(value), {}), torch.device),
    Kind(
        "torch.Generator",
        (torch.Generator,),
        torch.Tensor,
        lambda value: (value.get_state(), {"device": value.device.type}),
        _make_generator,
    ),
    Kind("torch.sparse", (torch.Tensor,), torch.Tensor, _take_sparse_apart, _make_sparse),
    Kind("torch.function", (type(_dtype_of),), str, _take_function_apart, _FUNCTIONS.__getitem__),
]


class TorchCodec(TensorCodec):
    def __init__(self, to_devices: bool, targets: Targets | None = None) -> None:
        """Without `targets`, tensors are loaded whole."""
        self._to_devices, self._targets = to_devices, targets

    def kinds(self) -> list[Kind]:
        return [*super().kinds(), *_KINDS]

    def pack(self, value: Any) -> Packed | None:
        if (shard := Shard.of(value)) is not None:
            return self._pack_shard(shard)
        held = value.data if isinstance(value, OffloadedTensor) else value
        is_parameter = type(held) is torch.nn.Parameter and not vars(held)
        if not (type(held) is torch.Tensor or is_parameter) or not is_plain_tensor(held):
            return super().pack(value)
        tensor = held.detach()

        def fetch() -> HostBytes:
            on_host = to_host(tensor).resolve_conj().resolve_neg().contiguous()
            return HostBytes(on_host, on_host.data_ptr(), on_host.numel() * on_host.element_size())

        packed = pack_elements(
            TORCH_TENSOR, _dtype_name(tensor.dtype), tensor.element_size(), tensor.shape, fetch
        )
        # Other tools expect row-major order, so a layout such as channels-last is only noted.
        order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
        details = {
            "order": not tensor.is_contiguous() and order,
            "device": value.device.type != "cpu" and value.device.type,
            "offloaded": isinstance(value, OffloadedTensor),
            "parameter": is_parameter,
            "trained": held.requires_grad,
        }
        packed.details.update({name: each for name, each in details.items() if each})
        return packed

    def _pack_shard(self, shard: Shard) -> Packed:
        sharding, packed = shard.sharding, self.pack(shard.local)
        start, shape = sharding.region()
        if packed is None or [*packed.tensor.shape[: len(shape)]] != shape:
            raise ValueError(
                f"a rank's part of a DTensor of shape {[*sharding.shape]} is no dense block of {shape}"
            )
        # That of an element's parts, if there is one.
        further = packed.tensor.shape[len(shape) :]
        block = Region([*start, *[0] * len(further)], packed.tensor.shape)
        is_whole = tuple(shape) == sharding.shape
        tensor = replace(packed.tensor, shape=[*sharding.shape, *further], shard=None if is_whole else block)
        writer = Writer.THIS_RANK if sharding.is_first_replica() else Writer.ANOTHER_RANK
        return Packed(packed.tag, packed.details | {"sharded": True}, tensor, writer)

    def region(self, name: str, shape: Sequence[int]) -> Region | None:
        sharding = self._targets and self._targets.known(name, shape)
        return sharding.region() if sharding else None

    def unpack(self, tag: str, tensor: LoadedTensor, details: dict[str, Any]) -> Any:
        if tag != TORCH_TENSOR:
            return super().unpack(tag, tensor, details)
        if self._targets is None or tensor.axes is not None:
            return self._unpack_plain(tensor, details)
        if sharding := self._targets.known(tensor.name, tensor.shape):
            # `region` has had only this rank's block read.
            block = tensor._replace(shape=sharding.region().shape)
            kept = {name: details.get(name) for name in ("order", "offloaded")}
            local = self._unpack_plain(block, kept | {"device": sharding.mesh.device_type})
        elif "sharded" in details and (sharding := self._targets.likely(tensor.name, tensor.shape)):
            whole = self._unpack_plain(tensor, {"device": sharding.mesh.device_type})
            spans = zip(*sharding.region(), strict=True)
            local = whole[tuple(slice(start, start + length) for start, length in spans)].clone()
        else:
            return self._unpack_plain(tensor, details)
        return Shard(local, sharding) if isinstance(local, OffloadedTensor) else sharding.wrap(local)

    def _unpack_plain(self, tensor: LoadedTensor, details: dict[str, Any]) -> Any:
        dtype, data = _dtype_of(tensor.dtype), tensor.data
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        result = flat.view(tuple(tensor.shape))
        if tensor.axes is not None:
            result = result.permute(tuple(tensor.axes))
        elif order := details.get("order"):
            result = result.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
        if self._to_devices:
            device = _usable(details.get("device", "cpu"))
            if details.get("offloaded"):
                return OffloadedTensor(result, device)
            result = result.to(device)
        is_trained = bool(details.get("trained"))
        return (
            torch.nn.Parameter(result, is_trained)
            if details.get("parameter")
            else result.requires_grad_(is_trained)
        )

    def harmless_global(self, module: str, name: str) -> Any:
        found = vars(torch).get(name) if module in ("torch", "torch._C") else None
        if isinstance(found, torch.dtype) or name in ("Size", "device", "Generator"):
            return found
        functions = (
            each for each in _FUNCTIONS.values() if (each.__module__, each.__qualname__) == (module, name)
        )
        return next(functions, None)
