"""Enforces a group's timeout. The engine's waits have none, so a thread ends one by stopping the engine."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from horovod.common import _basics
from horovod.common.exceptions import HorovodInternalError, _NonRetryableError

T = TypeVar("T")

CHECK_INTERVAL_SECONDS = 0.5

# The deadline of each wait, by a token.
_deadlines: dict[object, float] = {}
# It is held while the engine is being stopped.
_lock = threading.Lock()
_thread: threading.Thread | None = None


class CollectiveTimeoutError(_NonRetryableError):
    """Some rank has not made its call in time."""

    def __init__(self, call: str, seconds: float) -> None:
        super().__init__(call, seconds)

    def __str__(self) -> str:
        call, seconds = self.args
        return (
            f"{call} timed out after {seconds:g} s: not every rank has called it. Rank 0 names the missing "
            "ranks once a call has waited for HOROVOD_STALL_CHECK_TIME_SECONDS."
        )


def limited(wait: Callable[[], T], call: str, seconds: float) -> T:
    """The result of `wait`, which blocks in the engine."""
    if _thread is None and seconds != math.inf:
        _start()
    token = object()
    _deadlines[token] = time.monotonic() + seconds
    try:
        return wait()
    except HorovodInternalError:
        with _lock:
            if token not in _deadlines:
                raise CollectiveTimeoutError(call, seconds) from None
        raise
    finally:
        _deadlines.pop(token, None)


def _start() -> None:
    global _thread
    with _lock:
        if _thread is None:
            _thread = threading.Thread(target=_watch, name="roundel-timeouts", daemon=True)
            _thread.start()


def _watch() -> None:
    while True:
        time.sleep(CHECK_INTERVAL_SECONDS)
        for token, deadline in _deadlines.copy().items():
            if deadline < time.monotonic():
                with _lock:
                    if _deadlines.pop(token, None) is not None:
                        _basics.shutdown()
