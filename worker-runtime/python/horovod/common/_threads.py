"""Tells the script's threads apart in a way that all ranks share."""

import re
import secrets
import sys
import threading
import traceback
import weakref
import zlib
from collections import Counter
from typing import NamedTuple

# The names of pool threads, whose order means nothing because a task lands on any of them. Dummy threads
# are those that Python did not start.
_POOLS = re.compile(r"ThreadPoolExecutor|asyncio_|Dummy-|.*\(worker\)")
_POOL_MODULES = "concurrent", "multiprocessing", "queue", "threading"

_lock = threading.Lock()
_numbers: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
_counts: Counter[str] = Counter()
_raced_pools: set[str] = set()


class Role(NamedTuple):
    """What a thread does in the script. Unnamed calls match only between threads of equal roles."""

    number: int
    # Whether the thread keeps the number. One in a pool is asked again for each call.
    is_lasting: bool


def _kind(thread: threading.Thread) -> str:
    """The name without its numbers, which depend on which other threads a rank has made."""
    return re.sub(r"\d+", "", thread.name)


def _runs_a_task(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    modules = (
        []
        if frame is None
        else [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
    )
    return any(module.partition(".")[0] not in _POOL_MODULES for module in modules)


def current_role() -> Role:
    """That of the main thread is 0. Another's follows from its name, and its order among those so named."""
    current = threading.current_thread()
    if current is threading.main_thread():
        return Role(0, is_lasting=True)
    kind = _kind(current)
    if _POOLS.match(current.name):
        others = (each for each in threading.enumerate() if each is not current and _kind(each) == kind)
        pool = current.name.rpartition("_")[0] or kind
        if pool in _raced_pools or any(map(_runs_a_task, others)):
            # Tasks that run at once have no order from then on, so they get a number that no other rank has.
            _raced_pools.add(pool)
            return Role(secrets.randbits(32), is_lasting=False)
        return Role(zlib.crc32(kind.encode()), is_lasting=False)
    with _lock:
        # `enumerate` lists threads in the order in which they were started, which the ranks share.
        for thread in threading.enumerate():
            if _kind(thread) == kind and thread not in _numbers:
                _numbers[thread] = _counts[kind]
                _counts[kind] += 1
        return Role(zlib.crc32(f"{kind} {_numbers[current]}".encode()), is_lasting=True)
