"""Hands PyTorch tensors to the engine. Nothing here is differentiable."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from horovod._roundel import DATA_TYPES, Gathered, Pending, Session
from horovod.common._basics import session
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import global_process_set

# The op, the prescale factor and the postscale factor.
Reduction = tuple[int, float, float]

_DATA_TYPES = {getattr(torch, name): index for index, name in enumerate(DATA_TYPES) if hasattr(torch, name)}


class Started(NamedTuple):
    """A collective in flight."""

    pending: Pending
    finish: Callable[[Any], torch.Tensor]

    def wait(self) -> torch.Tensor:
        return self.finish(self.pending.wait())


def check_process_set(process_set: object) -> None:
    if process_set is not global_process_set:
        raise ValueError("This release of Roundel supports only hvd.global_process_set.")


def _check(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in _DATA_TYPES:
        raise ValueError(f"Tensors of type {tensor.dtype} are not supported.")
    if tensor.layout is not torch.strided:
        raise ValueError(f"Tensors of layout {tensor.layout} are not supported. Call to_dense() first.")


def copy(tensor: torch.Tensor) -> torch.Tensor:
    _check(tensor)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    _check(tensor)
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def _describe(tensor: torch.Tensor) -> list[tuple[object, int, int, Sequence[int], tuple[int, int] | None]]:
    device = None
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            raise ValueError(f"Tensors on {tensor.device} are not supported.")
        device = tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    # The engine holds the storage, because the tensor could be pointed at another in the meantime.
    return [(tensor.untyped_storage(), tensor.data_ptr(), _DATA_TYPES[tensor.dtype], tensor.shape, device)]


def _deliver(tensor: torch.Tensor, staged: torch.Tensor) -> torch.Tensor:
    if staged is not tensor:
        tensor.detach().copy_(staged)
    return tensor


def _wrap(like: torch.Tensor, results: list[Gathered]) -> torch.Tensor:
    (gathered,) = results
    shape = (gathered.rows, *like.shape[1:])
    if gathered.length == 0:
        return torch.empty(shape, dtype=like.dtype, device="cpu")
    memory: Any = (ctypes.c_char * gathered.length).from_address(gathered.address)
    memory.owner = gathered
    return torch.frombuffer(memory, dtype=like.dtype).view(shape).detach()


class _InPlace(NamedTuple):
    """A collective that overwrites its tensor, and takes one more argument."""

    verb: str
    method: Callable[..., Any]

    def run(self, tensor: torch.Tensor, name: str | None, argument: object) -> torch.Tensor:
        staged = _contiguous(tensor)
        self.method(session(), _describe(staged), _qualify(self.verb, name), argument, True)
        return _deliver(tensor, staged)

    def start(self, tensor: torch.Tensor, name: str | None, argument: object) -> Started:
        staged = _contiguous(tensor)
        pending = self.method(session(), _describe(staged), _qualify(self.verb, name), argument, False)
        return Started(pending, lambda _: _deliver(tensor, staged))


def _qualify(verb: str, name: str | None) -> str | None:
    return None if name is None else f"{verb}.{name}"


allreduce = _InPlace("allreduce", Session.allreduce)
broadcast = _InPlace("broadcast", Session.broadcast)


def allgather(tensor: torch.Tensor, name: str | None) -> torch.Tensor:
    return _wrap(
        tensor, session().allgather(_describe(_contiguous(tensor)), _qualify("allgather", name), True)
    )


def start_allgather(tensor: torch.Tensor, name: str | None) -> Started:
    pending = session().allgather(_describe(_contiguous(tensor)), _qualify("allgather", name), False)
    return Started(pending, lambda results: _wrap(tensor, results))


def wait_for_all(waits: Iterable[Callable[[], object]]) -> None:
    """Raise the first error only after all have ended, so that none still writes or holds its name."""
    errors = []
    for wait in waits:
        try:
            wait()
        except HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]
