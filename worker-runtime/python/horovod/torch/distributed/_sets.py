"""Gets the process sets that groups and pairs of ranks need.

The engine adds a set only with all ranks, but the first `send` between two comes unannounced. So a rank that
lacks a set starts an exchange, and each other rank takes part as soon as it waits for one that is in it.
"""

import threading

from horovod.common import _basics, _deadlocks, process_sets
from horovod.common._objects import allgather_among

_lock = threading.Lock()
_exchanging_thread: int | None = None


def require(ranks: tuple[int, ...]) -> int:
    """The id of the set of these ranks, which are in ascending order."""
    if len(ranks) == _basics.size():
        return 0
    if ranks not in process_sets._shared:
        with _lock:
            if ranks not in process_sets._shared:
                _exchange(ranks)
    return process_sets._shared[ranks]


def is_exchanging() -> bool:
    """Whether this thread waits for the other ranks to add a set."""
    return _exchanging_thread == threading.get_ident()


def _exchange(wanted: tuple[int, ...] | None) -> None:
    global _exchanging_thread
    _exchanging_thread = threading.get_ident()
    try:
        everyone = allgather_among(wanted, _deadlocks.NEW_SETS, process_sets.global_process_set)
        for ranks in sorted({*everyone} - {None}):
            process_sets._share(ranks)
    finally:
        _exchanging_thread = None


def _take_part(process_set_id: int) -> None:
    if not is_exchanging():
        with _lock:
            _exchange(None)


_deadlocks.handlers[_deadlocks.NEW_SETS_ALLGATHER] = _take_part
