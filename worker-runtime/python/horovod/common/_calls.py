"""Hands a framework's tensors to the engine. Nothing here is differentiable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from horovod._roundel import DATA_TYPES, Gathered, Pending
from horovod.common._basics import engine
from horovod.common._compression import Compressor, NoneCompressor
from horovod.common._dlpack import Described
from horovod.common._reduce_ops import Adasum
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, _label, global_process_set

# The op, the prescale factor and the postscale factor.
Reduction = tuple[int, float, float]

# Added to an op so many times, it names the type that float32 travels as.
_WIRE = 256

T = TypeVar("T")
R = TypeVar("R")
U = TypeVar("U")


class Request(NamedTuple):
    """What makes calls meet."""

    name: str | None
    process_set: ProcessSet = global_process_set
    prefix: str = ""

    def label(self, verb: str) -> tuple[str | None, int]:
        return _label(self.prefix + verb, self.name, self.process_set)


@dataclass(slots=True)
class Started(Generic[R]):
    """A collective in flight. After a blocking call, `pending` is its outcome instead."""

    pending: Any
    # The stream that must see the result, asked for when the result is.
    stream: Callable[[], int | None]
    finish: Callable[[Any], R]

    def is_done(self) -> bool:
        return not isinstance(self.pending, Pending) or self.pending.is_done()

    def poll(self) -> bool:
        """`is_done`, for a caller that may do nothing else until it is."""
        return not isinstance(self.pending, Pending) or self.pending.poll()

    def wait(self) -> R:
        is_pending = isinstance(self.pending, Pending)
        return self.finish(self.pending.wait(self.stream()) if is_pending else self.pending)

    def then(self, change: Callable[[R], U]) -> "Started[U]":
        return Started(self.pending, self.stream, lambda outcome: change(self.finish(outcome)))


def only(group: Started[tuple[T, ...]]) -> Started[T]:
    return group.then(lambda results: results[0])


class Calls(ABC, Generic[T]):
    """A framework supplies the abstract methods. With `wait`, a `start_` method runs its call to the end."""

    @abstractmethod
    def describe(self, contiguous: T) -> Described: ...

    @abstractmethod
    def contiguous(self, tensor: T) -> T:
        """The tensor itself, or a copy if the engine cannot work in its memory."""

    @abstractmethod
    def copy(self, tensor: T) -> T:
        """A contiguous one."""

    @abstractmethod
    def wrap(self, like: T, gathered: Gathered) -> T: ...

    @abstractmethod
    def counts(self, rows: list[int], splits: object) -> T:
        """An int32 tensor, on the device of `splits`."""

    def describe_any(self, contiguous: T) -> Described:
        """For a broadcast, which can send a type that the engine does not know as bytes."""
        return self.describe(contiguous)

    def overwrite(self, tensor: Any, values: T) -> None:
        tensor[...] = values

    def rows(self, tensor: Any, start: int, end: int) -> T:
        return self.copy(tensor[start:end])

    def is_plain_float32(self, tensor: T) -> bool:
        """Whether the engine can compress it as it is sent, which takes float32 in host memory."""
        return False

    def compressing(
        self, compression: type[Compressor], tensors: Sequence[T], reduction: Reduction
    ) -> tuple[type[Compressor], Reduction]:
        """Leaves an allreduce's compression to the engine where it can, and returns what remains."""
        op, prescale, postscale = reduction
        # A user's subclass may compress in its own way, so this is not inherited.
        wire = getattr(compression, "__dict__", {}).get("_wire")
        if wire is None or op == Adasum or not all(map(self.is_plain_float32, tensors)):
            return compression, reduction
        return NoneCompressor, (op + _WIRE * DATA_TYPES.index(wire), prescale, postscale)

    def stream(self, tensor: T) -> int | None:
        return None

    def _describe_all(self, tensors: Sequence[T]) -> list[Described]:
        if not tensors:
            raise ValueError("A group needs at least one tensor.")
        return [*map(self.describe, tensors)]

    def _deliver(self, tensor: T, staged: T) -> T:
        if staged is not tensor:
            self.overwrite(tensor, staged)
        return tensor

    def _started(self, pending: Any, first: T, finish: Callable[[Any], R]) -> Started[R]:
        return Started(pending, lambda: self.stream(first), finish)

    def allreduce(self, tensor: T, name: str | None, reduction: Reduction, among: ProcessSet) -> T:
        """In place and blocking, by the shortest way."""
        staged = self.contiguous(tensor)
        engine().allreduce([self.describe(staged)], _label("allreduce", name, among), reduction, True)
        return self._deliver(tensor, staged)

    def start_allreduce(
        self, tensors: Sequence[T], request: Request, reduction: Reduction, wait: bool = False
    ) -> Started[tuple[T, ...]]:
        """In place."""
        tensors = list(tensors)
        staged = [*map(self.contiguous, tensors)]
        pending = engine().allreduce(self._describe_all(staged), request.label("allreduce"), reduction, wait)
        return self._started(pending, staged[0], lambda _: tuple(map(self._deliver, tensors, staged)))

    def start_broadcast(self, tensor: T, request: Request, root_rank: int, wait: bool = False) -> Started[T]:
        """In place."""
        staged = self.contiguous(tensor)
        pending = engine().broadcast([self.describe_any(staged)], request.label("broadcast"), root_rank, wait)
        return self._started(pending, staged, lambda _: self._deliver(tensor, staged))

    def start_allgather(
        self, tensors: Sequence[T], request: Request, wait: bool = False
    ) -> Started[tuple[T, ...]]:
        staged = [*map(self.contiguous, tensors)]
        pending = engine().allgather(self._describe_all(staged), request.label("allgather"), wait)
        return self._started(pending, staged[0], lambda results: tuple(map(self.wrap, staged, results)))

    def start_reducescatter(
        self, tensors: Sequence[T], request: Request, reduction: Reduction, wait: bool = False
    ) -> Started[tuple[T, ...]]:
        copies = [*map(self.copy, tensors)]
        pending = engine().reducescatter(
            self._describe_all(copies), request.label("reducescatter"), reduction, wait
        )

        def cut(shares: list[tuple[int, int]]) -> tuple[T, ...]:
            return tuple(self.rows(whole, *share) for whole, share in zip(copies, shares, strict=True))

        return self._started(pending, copies[0], cut)

    def start_alltoall(
        self, tensor: T, splits: Any, request: Request, wait: bool = False
    ) -> Started[tuple[T, T]]:
        staged, counts = self.contiguous(tensor), splits.tolist() if hasattr(splits, "tolist") else splits
        is_list = isinstance(counts, Sequence) and all(isinstance(count, int) for count in counts)
        if not (counts is None or is_list):
            raise ValueError(f"splits must be a list of integers or a 1-D integer tensor, not {splits!r}.")
        pending = engine().alltoall([self.describe(staged)], request.label("alltoall"), counts, wait)
        return self._started(
            pending,
            staged,
            lambda results: (self.wrap(staged, results[0]), self.counts(results[0].rows, splits)),
        )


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


class Results(Generic[T]):
    """The blocking collectives that make new tensors. A framework with gradients overrides them."""

    def __init__(self, calls: Calls[T]) -> None:
        self.calls = calls

    def allreduce(self, tensors: Sequence[T], request: Request, reduction: Reduction) -> tuple[T, ...]:
        return self.calls.start_allreduce([*map(self.calls.copy, tensors)], request, reduction, True).wait()

    def allgather(self, tensors: Sequence[T], request: Request) -> tuple[T, ...]:
        return self.calls.start_allgather(tensors, request, True).wait()

    def broadcast(self, tensor: T, request: Request, root_rank: int) -> T:
        return self.calls.start_broadcast(self.calls.copy(tensor), request, root_rank, True).wait()

    def alltoall(self, tensor: T, splits: Any, request: Request) -> tuple[T, T]:
        return self.calls.start_alltoall(tensor, splits, request, True).wait()

    def reducescatter(self, tensors: Sequence[T], request: Request, reduction: Reduction) -> tuple[T, ...]:
        return self.calls.start_reducescatter(tensors, request, reduction, True).wait()
