"""Collectives on the tensors of any framework that offers DLPack, on the CPU or a GPU.

Tensors must be contiguous. DLPack cannot hand a result to a framework's stream, so each call returns
only when the GPU is done.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast

from horovod._roundel import TensorRef, import_dlpack
from horovod.common._basics import init, local_rank, local_size, rank, shutdown, size
from horovod.common._calls import Calls, Request
from horovod.common._reduce_ops import Average, Max, Min, Product, Sum, reduce_spec
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, add_process_set, global_process_set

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

# These frameworks cache and share their values, and not every version marks its exports as read-only.
_IMMUTABLE = {"jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow"}
# As DLPack numbers them.
_CUDA, _DEFAULT_STREAM = 2, 1


class Tensor(Protocol):
    """Any object that exports its memory through DLPack."""

    def __dlpack__(self, *, stream: int | None = None) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


T = TypeVar("T", bound=Tensor)


def _immutable_framework(tensor: Tensor) -> str | None:
    return _IMMUTABLE.get(type(tensor).__module__.partition(".")[0])


class _DlpackCalls(Calls[Tensor]):
    """DLPack cannot make a tensor, so a collective with an output needs the script's `empty`.

    That runs on the calling thread, whose current device and stream it may depend on.
    """

    waits_for_gpu = True

    def __init__(self, empty: Callable[[tuple[int, ...]], Tensor] | None = None) -> None:
        self._empty = empty

    def describe(self, contiguous: Tensor) -> TensorRef:
        if not _immutable_framework(contiguous):
            return import_dlpack(contiguous)
        # A result must go into the array that `empty` has just made, which JAX's versioned capsule forbids.
        on_gpu = contiguous.__dlpack_device__()[0] == _CUDA
        return import_dlpack(contiguous.__dlpack__(stream=_DEFAULT_STREAM if on_gpu else None))

    def describe_writable(self, contiguous: Tensor) -> TensorRef:
        if framework := _immutable_framework(contiguous):
            raise TypeError(
                f"{framework} arrays never change, so no call can work on one in place. "
                "Use allgather, or copy it into an array of CuPy, NumPy or PyTorch."
            )
        return import_dlpack(contiguous)

    def allocator(self, like: Tensor) -> Callable[[tuple[int, ...]], Tensor]:
        if not callable(self._empty):
            raise TypeError(f"empty must be a function from a shape to a tensor, not {self._empty!r}.")
        return self._empty


_in_place = _DlpackCalls()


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
    _in_place.run_allreduce_(tensor, name, reduce_spec(op, prescale_factor, postscale_factor), process_set)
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
    spec = reduce_spec(op, prescale_factor, postscale_factor)
    _in_place.allreduce_(tensors, Request(name, process_set, is_grouped=True), spec).run()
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
    spec = reduce_spec(op, prescale_factor, postscale_factor)
    return _in_place.reducescatter_([tensor], Request(name, process_set), spec).run()[0]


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
    _in_place.broadcast_(tensor, Request(name, process_set), root_rank).run()
    return tensor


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
        empty: Makes the result from its shape, with the input's type and device.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        What `empty` made, filled with all rows in rank order.

    Raises:
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return cast("T", _DlpackCalls(empty).allgather([tensor], Request(name, process_set)).run()[0])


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
        empty: Makes the result from its shape, with the input's type and device.
        splits: How many rows go to each rank. By default, equally many.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        What `empty` made, filled with the rows that arrived, and how many came from each rank.

    Raises:
        ValueError: An argument is not valid, or a tensor is not contiguous or not of a supported type.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    received = _DlpackCalls(empty).alltoall(tensor, splits, Request(name, process_set)).run()
    return cast("T", received.tensor), received.rows
