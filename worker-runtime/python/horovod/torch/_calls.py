"""Hands PyTorch tensors to the engine. Nothing here is differentiable."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from horovod._roundel import DATA_TYPES, Gathered, Pending, Session
from horovod.common._basics import session
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, _label, global_process_set

# The op, the prescale factor and the postscale factor.
Reduction = tuple[int, float, float]

_DATA_TYPES = {getattr(torch, name): index for index, name in enumerate(DATA_TYPES) if hasattr(torch, name)}


Splits = torch.Tensor | Sequence[int] | None
T = TypeVar("T")
U = TypeVar("U")


class Request(NamedTuple):
    """What makes calls meet."""

    name: str | None
    process_set: ProcessSet = global_process_set
    prefix: str = ""

    def label(self, verb: str) -> tuple[str | None, int]:
        return _label(self.prefix + verb, self.name, self.process_set)


@dataclass(slots=True)
class Started(Generic[T]):
    """A collective in flight. After a blocking call, `pending` is its outcome instead."""

    pending: Any
    first: torch.Tensor
    finish: Callable[[Any], T]

    def is_done(self) -> bool:
        return not isinstance(self.pending, Pending) or self.pending.is_done()

    def wait(self) -> T:
        if not isinstance(self.pending, Pending):
            return self.finish(self.pending)
        place = _place_of(self.first)
        return self.finish(self.pending.wait(place[1] if place else None))

    def then(self, change: Callable[[T], U]) -> "Started[U]":
        return Started(self.pending, self.first, lambda outcome: change(self.finish(outcome)))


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


def _place_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    """A GPU tensor's device, and the stream that is current there."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise ValueError(f"Tensors on {tensor.device} are not supported.")
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


def _describe(tensor: torch.Tensor) -> tuple[object, int, int, Sequence[int], tuple[int, int] | None]:
    # The engine holds the storage, because the tensor could be pointed at another in the meantime.
    return (
        tensor.untyped_storage(),
        tensor.data_ptr(),
        _DATA_TYPES[tensor.dtype],
        tensor.shape,
        _place_of(tensor),
    )


def _describe_all(tensors: Sequence[torch.Tensor]) -> list[Any]:
    if not tensors:
        raise ValueError("A group needs at least one tensor.")
    return [*map(_describe, tensors)]


def _deliver(tensor: torch.Tensor, staged: torch.Tensor) -> torch.Tensor:
    if staged is not tensor:
        tensor.detach().copy_(staged)
    return tensor


def _wrap(like: torch.Tensor, gathered: Gathered) -> torch.Tensor:
    shape = (sum(gathered.rows), *like.shape[1:])
    if gathered.length == 0:
        # It is empty, or on a GPU.
        result = torch.empty(shape, dtype=like.dtype, device=like.device)
        gathered.move_to(_describe(result), False)
        return result
    memory: Any = (ctypes.c_char * gathered.length).from_address(gathered.address)
    memory.owner = gathered
    return torch.frombuffer(memory, dtype=like.dtype).view(shape).detach()


class _InPlace(NamedTuple):
    """A collective that overwrites its tensor, and takes one more argument."""

    verb: str
    method: Callable[..., Any]

    def run(
        self, tensor: torch.Tensor, name: str | None, argument: object, among: ProcessSet = global_process_set
    ) -> torch.Tensor:
        staged = _contiguous(tensor)
        self.method(session(), [_describe(staged)], _label(self.verb, name, among), argument, True)
        return _deliver(tensor, staged)

    def start(
        self, tensor: torch.Tensor, name: str | None, argument: object, among: ProcessSet = global_process_set
    ) -> Started[torch.Tensor]:
        staged = _contiguous(tensor)
        pending = self.method(session(), [_describe(staged)], _label(self.verb, name, among), argument, False)
        return Started(pending, tensor, lambda _: _deliver(tensor, staged))


allreduce = _InPlace("allreduce", Session.allreduce)
broadcast = _InPlace("broadcast", Session.broadcast)

Group = Started[tuple[torch.Tensor, ...]]


def only(group: Group) -> Started[torch.Tensor]:
    return group.then(lambda results: results[0])


def start_allreduce(
    tensors: Sequence[torch.Tensor], request: Request, reduction: Reduction, wait: bool = False
) -> Group:
    tensors = list(tensors)
    staged = [*map(_contiguous, tensors)]
    pending = session().allreduce(_describe_all(staged), request.label("allreduce"), reduction, wait)
    return Started(pending, staged[0], lambda _: tuple(map(_deliver, tensors, staged)))


def start_allgather(tensors: Sequence[torch.Tensor], request: Request, wait: bool = False) -> Group:
    staged = [*map(_contiguous, tensors)]
    pending = session().allgather(_describe_all(staged), request.label("allgather"), wait)
    return Started(pending, staged[0], lambda results: tuple(map(_wrap, staged, results)))


def allgather(tensor: torch.Tensor, name: str | None) -> torch.Tensor:
    return start_allgather([tensor], Request(name), wait=True).wait()[0]


def start_reducescatter(
    tensors: Sequence[torch.Tensor], request: Request, reduction: Reduction, wait: bool = False
) -> Group:
    copies = [*map(copy, tensors)]
    pending = session().reducescatter(_describe_all(copies), request.label("reducescatter"), reduction, wait)

    def cut(shares: list[tuple[int, int]]) -> tuple[torch.Tensor, ...]:
        return tuple(whole[start:end].clone() for whole, (start, end) in zip(copies, shares, strict=True))

    return Started(pending, copies[0], cut)


def start_alltoall(
    tensor: torch.Tensor, splits: Splits, request: Request, wait: bool = False
) -> Started[tuple[torch.Tensor, torch.Tensor]]:
    staged, device = _contiguous(tensor), splits.device if isinstance(splits, torch.Tensor) else "cpu"
    counts = splits.tolist() if isinstance(splits, torch.Tensor) else splits
    if not (
        counts is None or (isinstance(counts, Sequence) and all(isinstance(count, int) for count in counts))
    ):
        raise ValueError(f"splits must be a list of integers or a 1-D integer tensor, not {splits!r}.")
    pending = session().alltoall([_describe(staged)], request.label("alltoall"), counts, wait)

    def finish(results: list[Gathered]) -> tuple[torch.Tensor, torch.Tensor]:
        return _wrap(staged, results[0]), torch.tensor(results[0].rows, dtype=torch.int32, device=device)

    return Started(pending, staged, finish)


def wait_for_all(waits: Iterable[Callable[[], object]]) -> None:
    """Raise the first error only after all have ended, so that none still writes or holds its name."""
    errors = []
    for wait in waits:
        try:
            wait()
        except HorovodInternalError as error:
            errors.append(error)
    try:
        if errors:
            raise errors[0]
    finally:
        # An error holds this frame, and the cycle would keep the step's tensors and its engine alive.
        errors.clear()
