"""Collectives on NDArrays. Each returns when it has run, so `priority` changes nothing."""

from collections.abc import Sequence
from typing import Any

from horovod.common._calls import Request
from horovod.common._reduce_ops import Average, reduce_spec, resolve_op
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._calls import NDArray, calls, mxnet_errors

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "reducescatter",
]


@mxnet_errors()
def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Reduce `tensor` over all ranks, element by element.

    Args:
        tensor: This rank's input.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.

    Returns:
        A new tensor that holds the reduction.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
    return calls.allreduce([tensor], Request(name, process_set), spec).run()[0]


@mxnet_errors()
def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Overwrite `tensor` with its reduction over all ranks.

    Args:
        tensor: This rank's input.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.

    Returns:
        `tensor`.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
    return calls.run_allreduce_(tensor, name, spec, process_set)


@mxnet_errors()
def grouped_allreduce(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """`allreduce` of each tensor, as one collective.

    Args:
        tensors: This rank's inputs.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.

    Returns:
        A new tensor for each input.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
    return [*calls.allreduce(tensors, Request(name, process_set, is_grouped=True), spec).run()]


@mxnet_errors()
def grouped_allreduce_(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """`allreduce_` of each tensor, as one collective.

    Args:
        tensors: This rank's inputs.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.

    Returns:
        The inputs, overwritten.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
    return [*calls.allreduce_(tensors, Request(name, process_set, is_grouped=True), spec).run()]


@mxnet_errors()
def allgather(
    tensor: NDArray, name: str | None = None, priority: int = 0, process_set: ProcessSet = global_process_set
) -> NDArray:
    """Concatenate all ranks' tensors along the first dimension, in which they may differ.

    Args:
        tensor: This rank's input.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.

    Returns:
        A new tensor with all rows, in rank order.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return calls.allgather([tensor], Request(name, process_set)).run()[0]


@mxnet_errors()
def grouped_allgather(
    tensors: Sequence[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    """`allgather` of each tensor, as one collective.

    Args:
        tensors: This rank's inputs.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.

    Returns:
        A new tensor for each input.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return [*calls.allgather(tensors, Request(name, process_set, is_grouped=True)).run()]


@mxnet_errors()
def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Give every rank the `tensor` of `root_rank`.

    Args:
        tensor: This rank's input.
        root_rank: The global rank whose values all take.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.

    Returns:
        A new tensor with the root's values.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return calls.broadcast(tensor, Request(name, process_set), root_rank).run()


@mxnet_errors()
def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Overwrite `tensor` with that of `root_rank`.

    Args:
        tensor: This rank's input.
        root_rank: The global rank whose values all take.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.

    Returns:
        `tensor`.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return calls.broadcast_(tensor, Request(name, process_set), root_rank).run()


@mxnet_errors()
def alltoall(
    tensor: NDArray,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send each rank some rows of `tensor`, and concatenate the rows that arrive.

    Args:
        tensor: This rank's input.
        splits: How many rows go to each rank. By default, equally many.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.

    Returns:
        The rows that arrived. With `splits`, a pair of those and how many came from each rank.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    counts = splits.asnumpy() if hasattr(splits, "asnumpy") else splits
    output, received = calls.alltoall_with_counts(tensor, counts, Request(name, process_set)).run()
    return output if splits is None else (output, received)


@mxnet_errors()
def reducescatter(
    tensor: NDArray,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """Reduce `tensor` over all ranks, and divide the result's rows among them.

    Args:
        tensor: This rank's input.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.

    Returns:
        A new tensor with this rank's rows. The first ranks get one more if they do not divide evenly.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(op, prescale_factor, postscale_factor)
    return calls.reducescatter([tensor], Request(name, process_set), spec).run()[0]


@mxnet_errors()
def grouped_reducescatter(
    tensors: Sequence[NDArray],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """`reducescatter` of each tensor, as one collective.

    Args:
        tensors: This rank's inputs.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        priority: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that take part.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.

    Returns:
        A new tensor for each input.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    spec = reduce_spec(op, prescale_factor, postscale_factor)
    return [*calls.reducescatter(tensors, Request(name, process_set, is_grouped=True), spec).run()]
