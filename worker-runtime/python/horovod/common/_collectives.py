"""Horovod's collectives with handles, for any framework whose tensors can be changed in place.

Calls with equal names are matched, in whatever order the ranks make them. Calls with no name are matched
in the order in which they are made. Leave a tensor alone while an in-place call on it is in flight.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from horovod._roundel import ReduceSpec
from horovod.common._calls import BlockingCalls, Request, single
from horovod.common._compression import Compressor, NoneCompressor
from horovod.common._handles import register
from horovod.common._reduce_ops import Average, reduce_spec, resolve_op
from horovod.common.process_sets import ProcessSet, global_process_set

T = TypeVar("T")


def run_compressed(
    compression: type[Compressor],
    collective: Callable[[Sequence[T], Request, ReduceSpec], Sequence[T]],
    tensors: Sequence[T],
    request: Request,
    spec: ReduceSpec,
) -> list[T]:
    """Compress `tensors`, pass them through `collective`, and decompress its results."""
    packed = [*map(compression.compress, tensors)]
    results = collective([each for each, _ in packed], request, spec)
    return [
        compression.decompress(result, context) for result, (_, context) in zip(results, packed, strict=True)
    ]


class Collectives(Generic[T]):
    """A framework's module offers these methods as its functions."""

    def __init__(self, blocking: BlockingCalls[T]) -> None:
        self._blocking = blocking
        self._calls = blocking.calls

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Reduce `tensor` over all ranks, element by element.

        Args:
            tensor: This rank's input.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            compression: How the values are made smaller on their way.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A new tensor that holds the reduction.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        compression, spec = self._calls.offload_compression(compression, [tensor], spec)
        return run_compressed(
            compression, self._blocking.allreduce, [tensor], Request(name, process_set), spec
        )[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Overwrite `tensor` with its reduction over all ranks.

        Args:
            tensor: This rank's input.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            `tensor`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        return self._calls.run_allreduce_(tensor, name, spec, process_set)

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce`.

        Args:
            tensor: This rank's input.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        return register(single(self._calls.allreduce([tensor], Request(name, process_set), spec)).start())

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce_`. Leave the input alone until it has ended.

        Args:
            tensor: This rank's input.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        return register(single(self._calls.allreduce_([tensor], Request(name, process_set), spec)).start())

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of each tensor, as one collective.

        Args:
            tensors: This rank's inputs.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            compression: How the values are made smaller on their way.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A new tensor for each input.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        compression, spec = self._calls.offload_compression(compression, tensors, spec)
        request = Request(name, process_set, is_grouped=True)
        return run_compressed(compression, self._blocking.allreduce, tensors, request, spec)

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`allreduce_` of each tensor, as one collective.

        Args:
            tensors: This rank's inputs.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            The inputs, overwritten.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        request = Request(name, process_set, is_grouped=True)
        return self._calls.allreduce_(tensors, request, spec).run()

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce`.

        Args:
            tensors: This rank's inputs.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        request = Request(name, process_set, is_grouped=True)
        return register(self._calls.allreduce(tensors, request, spec).start())

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce_`. Leave the input alone until it has ended.

        Args:
            tensors: This rank's inputs.
            average: Deprecated. True means `op=Average`, and False `op=Sum`.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(resolve_op(average, op), prescale_factor, postscale_factor)
        request = Request(name, process_set, is_grouped=True)
        return register(self._calls.allreduce_(tensors, request, spec).start())

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenate all ranks' tensors along the first dimension, in which they may differ.

        Args:
            tensor: This rank's input.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A new tensor with all rows, in rank order.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        return self._blocking.allgather([tensor], Request(name, process_set))[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather`. Leave the input alone until it has ended.

        Args:
            tensor: This rank's input.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        return register(single(self._calls.allgather([tensor], Request(name, process_set))).start())

    def grouped_allgather(
        self, tensors: Sequence[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> tuple[T, ...]:
        """`allgather` of each tensor, as one collective.

        Args:
            tensors: This rank's inputs.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A new tensor for each input.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        return self._blocking.allgather(tensors, Request(name, process_set, is_grouped=True))

    def grouped_allgather_async(
        self, tensors: Sequence[T], name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `grouped_allgather`. Leave the input alone until it has ended.

        Args:
            tensors: This rank's inputs.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        return register(self._calls.allgather(tensors, Request(name, process_set, is_grouped=True)).start())

    def broadcast(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Give every rank the `tensor` of `root_rank`.

        Args:
            tensor: This rank's input.
            root_rank: The global rank whose values all take.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A new tensor with the root's values.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        return self._blocking.broadcast(tensor, Request(name, process_set), root_rank)

    def broadcast_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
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
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        return self._calls.broadcast_(tensor, Request(name, process_set), root_rank).run()

    def broadcast_async(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `broadcast`.

        Args:
            tensor: This rank's input.
            root_rank: The global rank whose values all take.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        return register(self._calls.broadcast(tensor, Request(name, process_set), root_rank).start())

    def broadcast_async_(
        self, tensor: T, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `broadcast_`. Leave the input alone until it has ended.

        Args:
            tensor: This rank's input.
            root_rank: The global rank whose values all take.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        return register(self._calls.broadcast_(tensor, Request(name, process_set), root_rank).start())

    def alltoall(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Send each rank some rows of `tensor`, and concatenate the rows that arrive.

        Args:
            tensor: This rank's input.
            splits: How many rows go to each rank. By default, equally many.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            The rows that arrived. With `splits`, a pair of those and how many came from each rank.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
            HorovodInternalError: The ranks' calls do not match, or a rank is lost.
        """
        output, received = self._blocking.alltoall(tensor, splits, Request(name, process_set))
        return output if splits is None else (output, received)

    def alltoall_async(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall`. Leave the input alone until it has ended.

        Args:
            tensor: This rank's input.
            splits: How many rows go to each rank. By default, equally many.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            process_set: The ranks that take part.

        Returns:
            A handle for `poll` and `synchronize`. The result is the rows that arrived, and how many came from
            each rank.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        return register(self._calls.alltoall_with_counts(tensor, splits, Request(name, process_set)).start())

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduce `tensor` over all ranks, and divide the result's rows among them.

        Args:
            tensor: This rank's input.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            compression: How the values are made smaller on their way.
            op: `Average`, `Sum`, `Min`, `Max` or `Product`.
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
        request = Request(name, process_set)
        return run_compressed(compression, self._blocking.reducescatter, [tensor], request, spec)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter`.

        Args:
            tensor: This rank's input.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(op, prescale_factor, postscale_factor)
        return register(single(self._calls.reducescatter([tensor], Request(name, process_set), spec)).start())

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of each tensor, as one collective.

        Args:
            tensors: This rank's inputs.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            compression: How the values are made smaller on their way.
            op: `Average`, `Sum`, `Min`, `Max` or `Product`.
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
        request = Request(name, process_set, is_grouped=True)
        return run_compressed(compression, self._blocking.reducescatter, tensors, request, spec)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `grouped_reducescatter`.

        Args:
            tensors: This rank's inputs.
            name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
            op: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part.
            prescale_factor: Multiplies each rank's input.
            postscale_factor: Multiplies the result.

        Returns:
            A handle for `poll` and `synchronize`.

        Raises:
            ValueError: An argument is not valid, or the tensor's type is not supported.
        """
        spec = reduce_spec(op, prescale_factor, postscale_factor)
        request = Request(name, process_set, is_grouped=True)
        return register(self._calls.reducescatter(tensors, request, spec).start())
