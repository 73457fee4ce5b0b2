"""The collectives inside a program that XLA compiles, for JAX and TensorFlow. All are one custom call.

XLA fixes every shape when it compiles. So the ranks must gather equally many rows, and a call whose shapes
follow from the ranks says which those were. The gradients are those of docs/python.md.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from horovod._roundel import ReduceOp, ReduceSpec
from horovod.common import _basics
from horovod.common._reduce_ops import Average, Sum, reduce_spec
from horovod.common.process_sets import _registered_as

TARGET = "roundel_collective"

Arrays = Sequence[Any]
# Takes the floating-point inputs, and a gradient for each of their results.
Backward = Callable[[Arrays, Arrays], Arrays]


def attributes_of(spec: ReduceSpec) -> dict[str, int]:
    """A float attribute may have only 32 bits, so each scale is kept as the bits of an integer."""
    prescale, postscale = struct.unpack("2q", struct.pack("2d", spec.prescale, spec.postscale))
    return {"argument": int(spec.op), "prescale_bits": prescale, "postscale_bits": postscale}


def spec_of(attribute: Callable[[str], int]) -> ReduceSpec:
    """The reverse of `attributes_of`."""
    bits = struct.pack("2q", attribute("prescale_bits"), attribute("postscale_bits"))
    return reduce_spec(attribute("argument"), *struct.unpack("2d", bits))


class Call(NamedTuple):
    """The attributes of one custom call. Its operands are the arrays and a token."""

    # A collective, or else "topology", "fail" or "update". The arrays of an update are the weights.
    verb: str
    # Calls are matched in order. Names that differ never match.
    name: str = ""
    process_set: int = 0
    # The reduction, the root, or the field of the topology.
    argument: int = 0
    prescale_bits: int = 0
    postscale_bits: int = 0
    # Unless the size is 0, the call fails on any other rank or size.
    traced_rank: int = 0
    traced_size: int = 0
    # A number that tells the optimizer of an update from the others.
    optimizer: int = 0
    # The names of the weights, a line each. The ranks compare them at the third update.
    weights: str = ""
    # What "fail" says, or else the advice for weights that differ.
    message: str = ""

    @property
    def is_in_place(self) -> bool:
        return self.verb in ("allreduce", "broadcast", "reducescatter", "topology")

    @property
    def members(self) -> list[int]:
        process_set = _registered_as(self.process_set)
        if process_set is None or not process_set.included():
            raise ValueError(f"{self.verb}: rank {_basics.rank()} is not in process set {self.process_set}.")
        return list(process_set.ranks)

    def reducing(self, spec: ReduceSpec) -> "Call":
        return self._replace(**attributes_of(spec))  # type: ignore[arg-type]

    def for_these_ranks(self) -> "Call":
        return self._replace(traced_rank=_basics.rank(), traced_size=_basics.size())

    @property
    def gradient_name(self) -> str:
        return self.name and f"{self.name}.grad"

    def backward(self, verb: str) -> "Call":
        """The call for its gradient."""
        return Call(verb, self.gradient_name, self.process_set).for_these_ranks()

    def result_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """For arrays of these shapes. An allgather is given one row, which holds all of a rank's."""
        if self.verb == "allgather":
            return [[len(self.members), *shape[1:]] for shape in shapes]
        return [] if self.verb in ("fail", "update") else [[*shape] for shape in shapes]

    def attributes(self) -> dict[str, int | str]:
        """Those that are not at their defaults."""
        return {name: each for name, each in self._asdict().items() if each}


class CompiledCollectives(ABC):
    """A subclass says how its framework makes the custom call, and how it takes a gradient's rule."""

    # A module with `reshape`, `concat` and `zeros_like`.
    arrays: Any

    @abstractmethod
    def custom_call(self, call: Call, arrays: Arrays) -> Arrays: ...

    @abstractmethod
    def differentiable(
        self, forward: Callable[[Arrays], Arrays], backward: Backward, arrays: Arrays
    ) -> Arrays:
        """`forward(arrays)`, with that rule."""

    def shape(self, array: Any) -> list[Any]:
        """A dimension that is known only when XLA compiles may be a scalar of the framework."""
        return [*array.shape]

    def note_update(self, optimizer: int, process_set: int, weights: Mapping[str, Any], advice: str) -> None:
        """Count a step of the job. At a model's third, the ranks make sure that their `weights` agree."""
        names = "\n".join(name.replace("\n", " ") for name in weights)
        call = Call("update", process_set=process_set, optimizer=optimizer, weights=names, message=advice)
        self.custom_call(call, [*weights.values()])

    def allreduce(self, call: Call, arrays: Arrays) -> Arrays:
        def backward(_: Arrays, upstream: Arrays) -> Arrays:
            return self.allreduce(call._replace(name=call.gradient_name), upstream)

        return self.differentiable(lambda each: self.custom_call(call, each), backward, arrays)

    def _averages(self, call: Call, upstream: Arrays) -> Arrays:
        return self.allreduce(call.backward("allreduce").reducing(reduce_spec(Average)), upstream)

    def broadcast(self, call: Call, arrays: Arrays) -> Arrays:
        def backward(_: Arrays, upstream: Arrays) -> Arrays:
            averages = self._averages(call, upstream)
            return averages if _basics.rank() == call.argument else [*map(self.arrays.zeros_like, averages)]

        return self.differentiable(lambda each: self.custom_call(call, each), backward, arrays)

    def allgather(self, call: Call, arrays: Arrays) -> Arrays:
        members = call.members

        def forward(inputs: Arrays) -> Arrays:
            # As one row each, other numbers of rows are a mismatch that every rank finds.
            gathered = self.custom_call(call.for_these_ranks(), [each[None] for each in inputs])
            shapes = (self.shape(each) or [1] for each in inputs)
            return [
                self.arrays.reshape(whole, [len(members) * rows, *rest])
                for whole, (rows, *rest) in zip(gathered, shapes, strict=True)
            ]

        def backward(inputs: Arrays, upstream: Arrays) -> Arrays:
            return [
                self.arrays.reshape(average, [len(members), *self.shape(each)])[members.index(_basics.rank())]
                for each, average in zip(inputs, self._averages(call, upstream), strict=True)
            ]

        return self.differentiable(forward, backward, arrays)

    def alltoall(self, call: Call, array: Any) -> Any:
        """Each member gets equally many rows."""
        size, shape = len(call.members), self.shape(array)
        if not shape or (isinstance(shape[0], int) and shape[0] % size):
            raise ValueError(f"alltoall: the rows of the shape {shape} do not divide among {size} ranks.")

        def forward(inputs: Arrays) -> Arrays:
            rows, *rest = self.shape(inputs[0])
            blocks = self.arrays.reshape(inputs[0], [size, rows // size, *rest])
            return [self.arrays.reshape(self.custom_call(call.for_these_ranks(), [blocks])[0], [rows, *rest])]

        def backward(_: Arrays, upstream: Arrays) -> Arrays:
            return [self.alltoall(call.backward("alltoall"), upstream[0])]

        return self.differentiable(forward, backward, [array])[0]

    def reducescatter(self, call: Call, arrays: Arrays) -> Arrays:
        members, spec = call.members, spec_of(call.__getattribute__)
        position = members.index(_basics.rank())
        if not all(map(self.shape, arrays)):
            raise ValueError("reducescatter: a scalar has no rows to divide among the ranks.")

        def start(array: Any, member: int) -> Any:
            """The first members get one more row. It uses no `min`, which would branch on a scalar."""
            share, left = self.shape(array)[0] // len(members), self.shape(array)[0] % len(members)
            return member * share + (member + left - abs(member - left)) // 2

        def forward(inputs: Arrays) -> Arrays:
            wholes = self.custom_call(call.for_these_ranks(), inputs)
            return [each[start(each, position) : start(each, position + 1)] for each in wholes]

        def backward(inputs: Arrays, upstream: Arrays) -> Arrays:
            padded = []
            for each, own in zip(map(self.arrays.zeros_like, inputs), upstream, strict=True):
                parts = [each[: start(each, position)], own, each[start(each, position + 1) :]]
                padded.append(self.arrays.concat(parts, axis=0))
            factor = spec.prescale * spec.postscale * (len(members) if spec.op == ReduceOp.Sum else 1)
            return self.allreduce(call.backward("allreduce").reducing(reduce_spec(Sum, 1.0, factor)), padded)

        return self.differentiable(forward, backward, arrays)
