"""A rank's side of the turns. It runs the cases that the driver asks for, and sleeps in between."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple

Call = Callable[[], object]


class SelfTimed(NamedTuple):
    """A call that returns the seconds of the part that counts."""

    call: Callable[[], float]


def keep_freed_memory() -> None:
    """Otherwise luck decides which contender faults its gradients' pages in again at each step."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(most_mappings, 0)


def _seconds(work: Call | SelfTimed, calls: int) -> float:
    if isinstance(work, SelfTimed):
        return sum(work.call() for _ in range(calls))
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return time.perf_counter() - started


def serve(folder: Path, prepare: Callable[[Any], Call | SelfTimed], line_up: Call) -> None:
    prepared = None
    with Client(str(folder / "driver")) as driver:
        for case, calls, warm_up in iter(driver.recv, None):
            if case != prepared:
                prepared, work = case, prepare(case)
            # The other contenders have had the caches since the last turn.
            if warm_up:
                _seconds(work, 1)
            line_up()
            driver.send(_seconds(work, calls) / max(calls, 1))
