"""Collectives on the tensors of any framework that offers DLPack, on the CPU or a GPU.

Tensors must be contiguous. DLPack cannot hand a result to a framework's stream, so each call returns
only when the GPU is done.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from horovod._roundel import Gathered
from horovod.common._basics import engine, init, local_rank, local_size, rank, shutdown, size
from horovod.common._dlpack import Described, Tensor, describe, describe_writable
from horovod.common._reduce_ops import Average, Max, Min, Product, Sum
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, _label, add_process_set, global_process_set

__all__ = [
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allreduce_",
    "alltoall",
    "broadcast_",
    "global_process_set",
    "grouped_allreduce_",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "reducescatter_",
    "shutdown",
    "size",
]

T = TypeVar("T", bound=Tensor)


def allreduce_(
    tensor: T,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Overwrite `tensor` with its reduction over all ranks, and return it."""
    label = _label("allreduce", name, process_set)
    engine().allreduce([describe_writable(tensor)], label, (op, prescale_factor, postscale_factor), True)
    engine().synchronize()
    return tensor


def grouped_allreduce_(
    tensors: Sequence[T],
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Sequence[T]:
    """`allreduce_` of several tensors at once."""
    label = _label("grouped_allreduce", name, process_set)
    engine().allreduce(
        [*map(describe_writable, tensors)], label, (op, prescale_factor, postscale_factor), True
    )
    engine().synchronize()
    return tensors


def reducescatter_(
    tensor: Tensor,
    *,
    name: str | None = None,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> slice:
    """Reduce this rank's share of the rows in place, and return which they are. The others are spoilt."""
    label = _label("reducescatter", name, process_set)
    (rows,) = engine().reducescatter(
        [describe_writable(tensor)], label, (op, prescale_factor, postscale_factor), True
    )
    engine().synchronize()
    return slice(*rows)


def broadcast_(
    tensor: T, root_rank: int, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Overwrite `tensor` with that of `root_rank`, and return it."""
    engine().broadcast([describe_writable(tensor)], _label("broadcast", name, process_set), root_rank, True)
    engine().synchronize()
    return tensor


def _collect(source: Described, gathered: Gathered, empty: Callable[[tuple[int, ...]], T]) -> T:
    engine().synchronize()
    result = empty((sum(gathered.rows), *source[3][1:]))
    gathered.move_to(describe(result), True)
    return result


def allgather(
    tensor: Tensor,
    empty: Callable[[tuple[int, ...]], T],
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Join all ranks' tensors along the first dimension. `empty(shape)` makes a tensor for the result."""
    source = describe(tensor)
    (gathered,) = engine().allgather([source], _label("allgather", name, process_set), True)
    return _collect(source, gathered, empty)


def alltoall(
    tensor: Tensor,
    empty: Callable[[tuple[int, ...]], T],
    splits: Sequence[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> tuple[T, list[int]]:
    """Send `splits[i]` rows to rank i. Return what arrives, and how many rows came from each rank."""
    source = describe(tensor)
    (gathered,) = engine().alltoall([source], _label("alltoall", name, process_set), splits, True)
    return _collect(source, gathered, empty), gathered.rows
