"""Copies of a `state_dict`, in memory."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from horovod._roundel import flag
from horovod.torch._copies import copy_by_kernels, copy_on_host
from horovod.torch._objects import is_dtensor, is_plain_tensor
from horovod.torch.elastic._shards import Sharding


@dataclass(frozen=True)
class OffloadedTensor:
    """A tensor whose copy waits in host memory."""

    data: torch.Tensor
    device: torch.device


@dataclass(frozen=True)
class Shard:
    """This rank's block of a DTensor. It is copied like any tensor, with no collective."""

    local: torch.Tensor | OffloadedTensor
    sharding: Sharding

    @classmethod
    def of(cls, value: Any) -> "Shard | None":
        if is_dtensor(value):
            return cls(value.detach().to_local(), Sharding.of(value))
        return value if isinstance(value, cls) else None


def _as_dtensor(local: torch.Tensor, sharding: Sharding) -> Any:
    return sharding.wrap(local)


def _map(
    value: Any,
    old: Any,
    on_tensor: Callable[[Any, Any], Any],
    make_shard: Callable[[Any, Sharding], Any] = _as_dtensor,
) -> Any:
    if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        # A lazy module's tensor has no value yet, and keeps the one that it gets.
        return value
    if (shard := Shard.of(value)) is not None:
        earlier = Shard.of(old)
        return make_shard(on_tensor(shard.local, earlier and earlier.local), shard.sharding)
    if isinstance(value, OffloadedTensor) or (isinstance(value, torch.Tensor) and not value.is_sparse):
        return on_tensor(value, None if is_dtensor(old) else old)
    if isinstance(value, dict):
        # A module's state has its version in an attribute, which `copy` keeps.
        result, known = copy.copy(value), old if isinstance(old, dict) else {}
        result.update({key: _map(item, known.get(key), on_tensor, make_shard) for key, item in value.items()})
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

    return _BulkCopy(lambda value, old: _map(value, old, copy_tensor, Shard)).run(value, old)


_ORDINARY_TENSORS = {torch.Tensor, torch.nn.Parameter}
_IMMUTABLE = {int, float, bool, str, type(None)}


class _BulkCopy:
    """Copies the tensors in nested dictionaries over those of an old copy, all in a few calls."""

    def __init__(self, copy_other: Callable[[Any, Any], Any]) -> None:
        self._copy_other = copy_other
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        # Where in the result each target stands.
        self._places: list[tuple[dict[Any, Any], Any]] = []

    def run(self, value: Any, old: Any) -> Any:
        result, alike = self._collect(value, old), []
        for index in copy_on_host(self._targets, self._sources):
            target, source = self._targets[index], self._sources[index]
            if _form(target) == _form(source) and source.layout is torch.strided and not source.is_quantized:
                alike.append((target, source))
            else:
                holder, key = self._places[index]
                holder[key] = self._copy_other(source, None)
        copy_by_kernels(alike)
        return result

    def _collect(self, value: Any, old: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(old, dict)):
            return self._copy_other(value, old)
        result = value.copy() if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            earlier = old.get(key)
            if type(item) in _ORDINARY_TENSORS and type(earlier) is torch.Tensor:
                result[key] = earlier
                self._targets.append(earlier)
                self._sources.append(item)
                self._places.append((result, key))
            elif type(item) not in _IMMUTABLE:
                result[key] = self._collect(item, earlier)
        return result


_form = operator.attrgetter("shape", "dtype", "device", "layout")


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


def side_stream(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """A stream of its own, since a checkpoint must be saved while the training stream may hang."""
    return torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext()


def non_finite(snapshot: Any, path: str, may_be_infinite: Callable[[str], bool]) -> Iterator[str]:
    """The paths of the tensors that hold a NaN, or an inf where they may not."""
    if isinstance(snapshot, dict):
        for key, each in snapshot.items():
            yield from non_finite(each, f"{path}.{key}", may_be_infinite)
        return
    local = shard.local if (shard := Shard.of(snapshot)) else snapshot
    tensor = local.data if isinstance(local, OffloadedTensor) else local
    # PyTorch has no arithmetic for float8.
    if (
        is_plain_tensor(tensor)
        and tensor.is_floating_point()
        and tensor.element_size() > 1
        and tensor.numel()
    ):
        # Unlike `isfinite`, this needs no memory beside the tensor.
        with side_stream(tensor):
            bounds = torch.stack(tensor.aminmax()).cpu()
        if bounds.isnan().any() or not (bounds.isfinite().all() or may_be_infinite(path)):
            yield path
