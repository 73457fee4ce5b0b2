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
    """Overwrite `tensor` with its reduction over all ranks.

    Args:
        tensor: This rank's input.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        `tensor`.

    Raises:
        BufferError: The tensor is exported as read-only, or as a copy.
        TypeError: It has no `__dlpack__`, or is an array of JAX or TensorFlow.
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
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
    """`allreduce_` of each tensor, as one collective.

    Args:
        tensors: This rank's inputs.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        The inputs, overwritten.

    Raises:
        BufferError: The tensor is exported as read-only, or as a copy.
        TypeError: It has no `__dlpack__`, or is an array of JAX or TensorFlow.
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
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
    """Reduce `tensor` in place, but only in this rank's part of the rows. The others are left undefined.

    Args:
        tensor: This rank's input.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        The rows that hold this rank's result.

    Raises:
        BufferError: The tensor is exported as read-only, or as a copy.
        TypeError: It has no `__dlpack__`, or is an array of JAX or TensorFlow.
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    label = _label("reducescatter", name, process_set)
    (rows,) = engine().reducescatter(
        [describe_writable(tensor)], label, (op, prescale_factor, postscale_factor), True
    )
    engine().synchronize()
    return slice(*rows)


def broadcast_(
    tensor: T, root_rank: int, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> T:
    """Overwrite `tensor` with that of `root_rank`.

    Args:
        tensor: This rank's input.
        root_rank: The global rank whose values all take.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        `tensor`.

    Raises:
        BufferError: The tensor is exported as read-only, or as a copy.
        TypeError: It has no `__dlpack__`, or is an array of JAX or TensorFlow.
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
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
    """Concatenate all ranks' tensors along the first dimension, in which they may differ.

    Args:
        tensor: This rank's input.
        empty: Makes the result from its shape, with the input's type and device. Any thread may call it.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        What `empty` made, filled with all rows in rank order.

    Raises:
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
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
    """Send each rank some rows of `tensor`, and concatenate the rows that arrive.

    Args:
        tensor: This rank's input.
        empty: Makes the result from its shape, with the input's type and device. Any thread may call it.
        splits: How many rows go to each rank. By default, equally many.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        What `empty` made, filled with the rows that arrived, and how many came from each rank.

    Raises:
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    source = describe(tensor)
    (gathered,) = engine().alltoall([source], _label("alltoall", name, process_set), splits, True)
    return _collect(source, gathered, empty), gathered.rows
