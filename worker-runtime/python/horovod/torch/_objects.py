"""Broadcasts an object that holds tensors. A pickled tensor would keep the number of the root's GPU."""

import io
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from horovod.common._basics import rank
from horovod.common._calls import Request, wait_for_all
from horovod.common._objects import Pickler, broadcast_object
from horovod.torch._calls import calls


class Placeholder(NamedTuple):
    """Stands for a tensor of the root's, which follows unpickled."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Placeholder":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    def allocate(self, gpu: torch.device) -> torch.Tensor:
        device = "cpu" if self.on_cpu else gpu
        return torch.empty(self.shape, dtype=self.dtype, device=device, requires_grad=self.requires_grad)


def is_dtensor(value: object) -> bool:
    """By name, since the class lies elsewhere in each release of PyTorch, and takes long to import."""
    return type(value).__name__ == "DTensor" and isinstance(value, torch.Tensor)


def is_plain_tensor(value: object) -> bool:
    """Whether its elements lie in ordinary memory."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    return not (value.is_quantized or value.is_nested or value.is_meta or is_dtensor(value))


def own_gpu(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The GPU that `tensors` are on, or else the current one."""
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cuda"))


def broadcast_tensors(tensors: Iterable[tuple[str, torch.Tensor]], root_rank: int) -> None:
    """Overwrite named tensors with those of `root_rank`."""
    started = [calls.broadcast_(tensor, Request(name), root_rank).start() for name, tensor in tensors]
    wait_for_all(call.wait for call in started)


def broadcast_with_tensors(obj: Any, root_rank: int, name: str, gpu: torch.device) -> Any:
    """Return the `obj` of `root_rank`. Its tensors that are on a GPU come to this rank's `gpu`.

    For each DTensor in it a rank gets the one in its own `obj`, since the root has only its own shards.
    """
    found: dict[int, tuple[int, torch.Tensor]] = {}
    data, shards = io.BytesIO(), list[torch.Tensor]()
    is_root = rank() == root_rank
    if is_root:
        _TensorPickler(data, found, shards).dump(obj)
    tensors = [tensor for _, tensor in found.values()]
    pickled, placeholders, shapes = broadcast_object(
        (data.getvalue(), [*map(Placeholder.of, tensors)], [each.shape for each in shards]), root_rank, name
    )
    if shapes and not is_root:
        _TensorPickler(io.BytesIO(), {}, shards).dump(obj)
        if shapes != [each.shape for each in shards]:
            raise ValueError(
                f"Rank {rank()} has other DTensors than rank {root_rank}. Shard alike on every rank."
            )
    # The root's tensors may be views that cannot be written to.
    tensors = [*map(calls.contiguous, tensors)] if is_root else [each.allocate(gpu) for each in placeholders]
    broadcast_tensors(((f"{name}.{index}", tensor) for index, tensor in enumerate(tensors)), root_rank)
    return obj if is_root else _TensorUnpickler(io.BytesIO(pickled), [*tensors, *reversed(shards)]).load()


class _TensorPickler(Pickler):  # type: ignore[misc]
    """Refers to a tensor by its index in `found`, and to a DTensor by a negative number."""

    def __init__(
        self, file: io.BytesIO, found: dict[int, tuple[int, torch.Tensor]], shards: list[torch.Tensor]
    ) -> None:
        super().__init__(file)
        self._found, self._shards = found, shards

    def persistent_id(self, value: Any) -> int | None:
        if is_dtensor(value):
            self._shards.append(value)
            return -len(self._shards)
        if type(value) is not torch.Tensor or not is_plain_tensor(value):
            return None
        return self._found.setdefault(id(value), (len(self._found), value))[0]


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]
