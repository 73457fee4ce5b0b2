"""Collectives on anything that can be pickled."""

import ctypes
import itertools
import pickle
from typing import Any

from horovod._roundel import DATA_TYPES
from horovod.common._basics import engine, rank
from horovod.common._dlpack import Described, memory_of
from horovod.common._reduce_ops import Max
from horovod.common.process_sets import ProcessSet, _label, global_process_set

try:
    from cloudpickle import Pickler as Pickler
    from cloudpickle import dumps
except ImportError:
    # An injected runtime has only what the image brings.
    from pickle import Pickler as Pickler
    from pickle import dumps

__all__ = ["allgather_object", "broadcast_object"]

_BYTES = DATA_TYPES.index("uint8")


def _describe(data: bytearray) -> Described:
    view = (ctypes.c_char * len(data)).from_buffer(data)
    return view, ctypes.addressof(view), _BYTES, [len(data)], None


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
        label = _label("broadcast", None if name is None else f"{name}.{part}", process_set)
        engine().broadcast([_describe(data)], label, root_rank, True)
        return data

    # A process that has come to join knows its rank only once it is admitted.
    engine()
    is_root = rank() == root_rank
    data = bytearray(dumps(obj) if is_root else b"")
    length = int.from_bytes(broadcast(bytearray(len(data).to_bytes(8, "little")), "sz"), "little")
    data = broadcast(data if is_root else bytearray(length), "t")
    return obj if is_root else pickle.loads(data)


def allgather_among(obj: Any, name: str | None, process_set: ProcessSet) -> list[Any]:
    label = _label("allgather", None if name is None else f"{name}.t", process_set)
    (gathered,) = engine().allgather([_describe(bytearray(dumps(obj)))], label, True)
    everyone, edges = memoryview(memory_of(gathered)), itertools.accumulate(gathered.rows, initial=0)
    return [pickle.loads(everyone[start:end]) for start, end in itertools.pairwise(edges)]


def allgather_among_present(obj: Any, name: str, process_set: ProcessSet) -> dict[int, Any]:
    """By rank. It is made of allreduces, so it leaves out the ranks that have called `join`."""
    data, lengths = dumps(obj), [0] * len(process_set.ranks)
    position = process_set.ranks.index(rank())
    lengths[position] = len(data)
    label = _label("allreduce", name, process_set)
    lengths = engine().allreduce_max(f"allreduce.{name}.lengths", lengths, label[1])
    edges = [*itertools.accumulate(lengths, initial=0)]
    everyone = bytearray(edges[-1])
    everyone[edges[position] : edges[position + 1]] = data
    engine().allreduce([_describe(everyone)], label, (Max, 1.0, 1.0), True)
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
