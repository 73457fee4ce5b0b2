"""Collectives on anything that can be pickled."""

import ctypes
import itertools
import pickle
from collections.abc import Callable
from typing import Any

from horovod._roundel import DataType, TensorRef
from horovod.common._basics import engine, rank
from horovod.common._calls import Calls, Request
from horovod.common._reduce_ops import Max, reduce_spec
from horovod.common.process_sets import ProcessSet, _id_of, global_process_set

try:
    from cloudpickle import Pickler as Pickler
    from cloudpickle import dumps
except ImportError:
    # An injected runtime has only what the image brings.
    from pickle import Pickler as Pickler
    from pickle import dumps

__all__ = ["allgather_object", "broadcast_object"]


class _BytesCalls(Calls[bytearray]):
    allocates_on_any_thread = True

    def describe(self, contiguous: bytearray) -> TensorRef:
        view = (ctypes.c_char * len(contiguous)).from_buffer(contiguous)
        return TensorRef(view, ctypes.addressof(view), DataType.Uint8, [len(contiguous)])

    def allocator(self, like: bytearray) -> Callable[[tuple[int, ...]], bytearray]:
        return lambda shape: bytearray(shape[0])


_calls = _BytesCalls()


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Give every rank the `obj` of `root_rank`.

    Args:
        obj: This rank's object, which must be picklable.
        root_rank: The global rank whose values all take.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        process_set: The ranks that take part.

    Returns:
        The root's object. On other ranks it is a copy.

    Raises:
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """

    def broadcast(data: bytearray, part: str) -> bytearray:
        request = Request(None if name is None else f"{name}.{part}", process_set)
        return _calls.broadcast_(data, request, root_rank).run()

    # A process that has come to join knows its rank only once it is admitted.
    engine()
    is_root = rank() == root_rank
    data = bytearray(dumps(obj) if is_root else b"")
    length = int.from_bytes(broadcast(bytearray(len(data).to_bytes(8, "little")), "sz"), "little")
    data = broadcast(data if is_root else bytearray(length), "t")
    return obj if is_root else pickle.loads(data)


def allgather_among(obj: Any, name: str | None, process_set: ProcessSet) -> list[Any]:
    """Every member's `obj`, in rank order."""
    request = Request(None if name is None else f"{name}.t", process_set)
    (received,) = _calls.allgather_with_rows([bytearray(dumps(obj))], request).run()
    everyone, edges = memoryview(received.tensor), itertools.accumulate(received.rows, initial=0)
    return [pickle.loads(everyone[start:end]) for start, end in itertools.pairwise(edges)]


def allgather_among_present(obj: Any, name: str, process_set: ProcessSet) -> dict[int, Any]:
    """The members' objects by rank. It uses allreduces, so it works without those that have called `join`."""
    data, lengths = dumps(obj), [0] * len(process_set.ranks)
    position = process_set.ranks.index(rank())
    lengths[position] = len(data)
    lengths = engine().allreduce_max(f"allreduce.{name}.lengths", lengths, _id_of(process_set))
    edges = [*itertools.accumulate(lengths, initial=0)]
    everyone = bytearray(edges[-1])
    everyone[edges[position] : edges[position + 1]] = data
    _calls.run_allreduce_(everyone, name, reduce_spec(Max), process_set)
    spans = zip(process_set.ranks, itertools.pairwise(edges), strict=True)
    return {member: pickle.loads(everyone[start:end]) for member, (start, end) in spans if end > start}


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Collect an object from every rank.

    Args:
        obj: This rank's object, which must be picklable.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.

    Returns:
        The objects, in rank order.

    Raises:
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return allgather_among(obj, name, global_process_set)
