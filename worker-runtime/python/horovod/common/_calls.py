"""Turns a framework's tensors into calls of the engine. Nothing here is differentiable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from horovod._roundel import GpuStream, Operation, Outcome, ReduceOp, ReduceSpec, TensorRef, Work
from horovod.common._basics import current_engine, engine
from horovod.common._compression import Compressor, NoneCompressor
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, _id_of, global_process_set

T = TypeVar("T")
R = TypeVar("R")
U = TypeVar("U")


class Request(NamedTuple):
    """What matches a call with those of the other ranks."""

    name: str | None
    process_set: ProcessSet = global_process_set
    is_grouped: bool = False

    def full_name(self, verb: str) -> str | None:
        """The name for the engine. With the verb in it, different collectives may share a user's name."""
        if self.name is None:
            return None
        return f"grouped_{verb}.{self.name}" if self.is_grouped else f"{verb}.{self.name}"


@dataclass(slots=True)
class Call(Generic[R]):
    """A collective that is ready to be run or started, once."""

    operation: Operation
    tensors: list[TensorRef]
    name: str | None
    process_set_id: int
    # Makes the framework's result.
    finish: Callable[[Outcome], R]
    # Gives the stream that must see the result, at the time when the script waits for it.
    current_stream: Callable[[], GpuStream | None]

    def run(self) -> R:
        """Block until the result is there. This thread drives the engine meanwhile, if no other does."""
        return self.finish(engine().run(self.operation, self.tensors, self.name, self.process_set_id))

    def start(self, lazily: bool = False) -> "InFlight[R]":
        """Run it in the background, or else `lazily`, when a thread next waits for any collective."""
        work = engine().submit(self.operation, self.tensors, self.name, self.process_set_id, lazily=lazily)
        return InFlight(work, self.finish, self.current_stream)

    def then(self, change: Callable[[R], U]) -> "Call[U]":
        """The same collective, with `change` applied to its result."""
        finish = self.finish
        return Call(
            self.operation,
            self.tensors,
            self.name,
            self.process_set_id,
            lambda outcome: change(finish(outcome)),
            self.current_stream,
        )


@dataclass(slots=True)
class InFlight(Generic[R]):
    """A `Call` that has been started."""

    work: Work
    finish: Callable[[Outcome], R]
    current_stream: Callable[[], GpuStream | None]

    def wait(self) -> R:
        return self.finish(self.work.wait(self.current_stream()))


@dataclass(slots=True)
class Received(Generic[T]):
    """One result of an allgather or an alltoall."""

    tensor: T
    # How many of its rows came from each rank.
    rows: list[int]


def single(group: Call[tuple[T, ...]]) -> Call[T]:
    """A call on a group of one tensor, as a call on that tensor."""
    return group.then(lambda results: results[0])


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


class Calls(ABC, Generic[T]):
    """The collectives on one kind of tensor. A subclass says how to describe and to allocate one."""

    # Whether the engine may call what `allocator` gives, from a thread of its own, and so write results
    # straight into the framework's memory. If not, they are copied there on the thread that waits.
    allocates_on_any_thread = False
    # Whether a result waits for the GPU, because the framework has no stream that could wait in its place.
    waits_for_gpu = False

    @abstractmethod
    def describe(self, contiguous: T) -> TensorRef: ...

    @abstractmethod
    def allocator(self, like: T) -> Callable[[tuple[int, ...]], T]:
        """A function from a shape to a new tensor with the type and the device of `like`."""

    def describe_writable(self, contiguous: T) -> TensorRef:
        """`describe`, for a reduction that overwrites the tensor."""
        return self.describe(contiguous)

    def describe_any(self, contiguous: T) -> TensorRef:
        """`describe`, for a broadcast, which can send a type that the engine does not know as bytes."""
        return self.describe_writable(contiguous)

    def contiguous(self, tensor: T) -> T:
        """The tensor itself, or a copy if the engine cannot work in its memory."""
        return tensor

    def overwrite(self, tensor: Any, values: T) -> None:
        tensor[...] = values

    def current_stream(self, tensor: T) -> GpuStream | None:
        """The stream that this thread uses on the tensor's GPU, if the framework tells."""
        return None

    def adopt(self, output: T) -> T:
        """Make an output that was allocated for the call's stream safe to use on the current one."""
        return output

    def run_allreduce_(self, tensor: T, name: str | None, spec: ReduceSpec, process_set: ProcessSet) -> T:
        """`single(allreduce_(...)).run()` with fewer objects, whose making would show for a small tensor."""
        staged = self.contiguous(tensor)
        full_name = None if name is None else f"allreduce.{name}"
        engine().run(
            Operation.allreduce(spec), [self.describe_writable(staged)], full_name, _id_of(process_set)
        )
        if self.waits_for_gpu:
            current_engine().synchronize()
        return self._copy_back(tensor, staged)

    def allreduce_(self, tensors: Sequence[T], request: Request, spec: ReduceSpec) -> Call[tuple[T, ...]]:
        tensors = list(tensors)
        staged = [*map(self.contiguous, tensors)]
        return self._call(
            "allreduce",
            Operation.allreduce(spec),
            staged,
            self.describe_writable,
            request,
            lambda _: tuple(map(self._copy_back, tensors, staged)),
        )

    def broadcast_(self, tensor: T, request: Request, root_rank: int) -> Call[T]:
        staged = self.contiguous(tensor)
        return self._call(
            "broadcast",
            Operation.broadcast(root_rank),
            [staged],
            self.describe_any,
            request,
            lambda _: self._copy_back(tensor, staged),
        )

    def reducescatter_(
        self, contiguous: Sequence[T], request: Request, spec: ReduceSpec
    ) -> Call[list[slice]]:
        """Its result is the rows of each tensor that hold this rank's part. The others are undefined."""
        return self._call(
            "reducescatter",
            Operation.reducescatter(spec),
            contiguous,
            self.describe_writable,
            request,
            lambda outcome: outcome.reduced_rows,
        )

    def allgather(self, tensors: Sequence[T], request: Request) -> Call[tuple[T, ...]]:
        call = self.allgather_with_rows(tensors, request)
        return call.then(lambda results: tuple(each.tensor for each in results))

    def allgather_with_rows(self, tensors: Sequence[T], request: Request) -> Call[tuple[Received[T], ...]]:
        return self._gather("allgather", Operation.allgather, tensors, request)

    def alltoall(self, tensor: T, splits: Any, request: Request) -> Call[Received[T]]:
        counts = splits.tolist() if hasattr(splits, "tolist") else splits
        is_list = isinstance(counts, Sequence) and all(isinstance(count, int) for count in counts)
        if not (counts is None or is_list):
            raise ValueError(f"splits must be a list of integers or a 1-D integer tensor, not {splits!r}.")
        return single(
            self._gather("alltoall", lambda allocate: Operation.alltoall(counts, allocate), [tensor], request)
        )

    def _gather(
        self,
        verb: str,
        make_operation: Callable[[Callable[[int, list[int]], TensorRef] | None], Operation],
        tensors: Sequence[T],
        request: Request,
    ) -> Call[tuple[Received[T], ...]]:
        """A collective whose outputs have sizes that are known only once the ranks' calls are matched."""
        staged = [*map(self.contiguous, tensors)]
        allocators = [*map(self.allocator, staged)]
        outputs: dict[int, T] = {}

        def allocate(index: int, shape: list[int]) -> TensorRef:
            outputs[index] = allocators[index](tuple(shape))
            return self.describe(outputs[index])

        def finish(outcome: Outcome) -> tuple[Received[T], ...]:
            results = []
            for index, gathered in enumerate(outcome.gathered):
                if index not in outputs:
                    gathered.move_to(allocate(index, gathered.shape))
                results.append(Received(self.adopt(outputs[index]), gathered.rows))
            return tuple(results)

        operation = make_operation(allocate if self.allocates_on_any_thread else None)
        return self._call(verb, operation, staged, self.describe, request, finish)

    def _call(
        self,
        verb: str,
        operation: Operation,
        staged: Sequence[T],
        describe: Callable[[T], TensorRef],
        request: Request,
        finish: Callable[[Outcome], R],
    ) -> Call[R]:
        if not staged:
            raise ValueError("A group needs at least one tensor.")
        return Call(
            operation,
            [*map(describe, staged)],
            request.full_name(verb),
            _id_of(request.process_set),
            _after_gpu(finish) if self.waits_for_gpu else finish,
            lambda: self.current_stream(staged[0]),
        )

    def _copy_back(self, tensor: T, staged: T) -> T:
        if staged is not tensor:
            self.overwrite(tensor, staged)
        return tensor


def _after_gpu(finish: Callable[[Outcome], R]) -> Callable[[Outcome], R]:
    def wait_and_finish(outcome: Outcome) -> R:
        current_engine().synchronize()
        return finish(outcome)

    return wait_and_finish


class FrameworkCalls(Calls[T]):
    """Adds the collectives that leave their inputs alone, for a framework whose tensors can be copied."""

    @abstractmethod
    def copy(self, tensor: T) -> T:
        """A contiguous copy."""

    @abstractmethod
    def counts(self, rows: list[int], splits: object) -> T:
        """`rows` as an int32 tensor, on the device of `splits`."""

    def copy_rows(self, tensor: Any, rows: slice) -> T:
        return self.copy(tensor[rows])

    def is_host_float32(self, tensor: T) -> bool:
        """Whether it is float32 in host memory, which the engine can compress as it sends it."""
        return False

    def offload_compression(
        self, compression: type[Compressor], tensors: Sequence[T], spec: ReduceSpec
    ) -> tuple[type[Compressor], ReduceSpec]:
        """Leave an allreduce's compression to the engine where it can. Returns what then remains to use."""
        # A user's subclass may compress in its own way, so `_wire` is not inherited.
        wire = getattr(compression, "__dict__", {}).get("_wire")
        if wire is None or spec.op == ReduceOp.Adasum or not all(map(self.is_host_float32, tensors)):
            return compression, spec
        return NoneCompressor, ReduceSpec(spec.op, spec.prescale, spec.postscale, wire)

    def allreduce(self, tensors: Sequence[T], request: Request, spec: ReduceSpec) -> Call[tuple[T, ...]]:
        return self.allreduce_([*map(self.copy, tensors)], request, spec)

    def broadcast(self, tensor: T, request: Request, root_rank: int) -> Call[T]:
        return self.broadcast_(self.copy(tensor), request, root_rank)

    def reducescatter(self, tensors: Sequence[T], request: Request, spec: ReduceSpec) -> Call[tuple[T, ...]]:
        copies = [*map(self.copy, tensors)]
        call = self.reducescatter_(copies, request, spec)
        return call.then(lambda rows: tuple(map(self.copy_rows, copies, rows)))

    def alltoall_with_counts(self, tensor: T, splits: Any, request: Request) -> Call[tuple[T, T]]:
        """Its result is Horovod's pair: the rows that arrived, and a tensor of how many from each rank."""
        call = self.alltoall(tensor, splits, request)
        return call.then(lambda received: (received.tensor, self.counts(received.rows, splits)))


class BlockingCalls(Generic[T]):
    """Runs the collectives that make new tensors. PyTorch overrides these with differentiable ones."""

    def __init__(self, calls: FrameworkCalls[T]) -> None:
        self.calls = calls

    def allreduce(self, tensors: Sequence[T], request: Request, spec: ReduceSpec) -> tuple[T, ...]:
        return self.calls.allreduce(tensors, request, spec).run()

    def allgather(self, tensors: Sequence[T], request: Request) -> tuple[T, ...]:
        return self.calls.allgather(tensors, request).run()

    def broadcast(self, tensor: T, request: Request, root_rank: int) -> T:
        return self.calls.broadcast(tensor, request, root_rank).run()

    def alltoall(self, tensor: T, splits: Any, request: Request) -> tuple[T, T]:
        return self.calls.alltoall_with_counts(tensor, splits, request).run()

    def reducescatter(self, tensors: Sequence[T], request: Request, spec: ReduceSpec) -> tuple[T, ...]:
        return self.calls.reducescatter(tensors, request, spec).run()
