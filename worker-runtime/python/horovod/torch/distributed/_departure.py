"""Keeps a rank that has finished from stopping the engine, in which others may still talk among themselves.

Such a rank announces that it is leaving, and exits once all have. A rank that waits for one that is leaving
announces it too, so that the other exits, and the wait fails as it does for any rank that has gone.
"""

import contextlib
import sys
import threading

import torch
from horovod._roundel import Operation, ReduceOp, ReduceSpec, Work
from horovod.common import _basics, _deadlocks
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.distributed import _sets
from horovod.torch.distributed._transfers import describe

_lock = threading.Lock()
_has_arrived = False
_announcement: Work | None = None


def has_arrived() -> bool:
    """Whether the process has ever made a default group."""
    return _has_arrived


def arrive() -> None:
    """Call this for each new default group."""
    global _has_arrived, _announcement
    if _announcement is not None:
        wait_for_others()
    _has_arrived, _announcement = True, None


def announce() -> None:
    global _announcement
    # With the engine gone, nobody is left to wait for.
    with _lock, contextlib.suppress(HorovodInternalError):
        # The ranks of an elastic job leave one by one.
        if _announcement is None and not _basics.is_elastic():
            operation = Operation.allreduce(ReduceSpec(ReduceOp.Max))
            flag = describe(torch.zeros(1, dtype=torch.uint8, device="cpu"))
            _announcement = _basics.current_engine().submit(operation, [flag], _deadlocks.DEPARTURE)


def wait_for_others() -> None:
    # Python sets `last_value` when an exception ends the script, and such a rank must not delay the news.
    if getattr(sys, "last_value", None) is None:
        announce()
        if _announcement is not None:
            with contextlib.suppress(HorovodInternalError):
                # This raises in a forked child, which has its parent's announcement.
                _basics.current_engine()
                _announcement.wait()


def _release_leavers(process_set_id: int) -> None:
    # A rank that is leaving still helps to add a set.
    if not _sets.is_exchanging():
        announce()


_deadlocks.handlers[_deadlocks.DEPARTURE] = _release_leavers
