"""Tells the script's threads apart in a way that all ranks share. The engine asks, once for each thread."""

import re
import threading
import weakref
import zlib
from collections import Counter

# A task lands on any thread of these, so their order means nothing. Dummy threads were not made by Python.
_POOLS = re.compile(r"ThreadPoolExecutor|asyncio_|Dummy-|.*\(worker\)")

_lock = threading.Lock()
_numbers: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
_counts: Counter[str] = Counter()


def _kind(thread: threading.Thread) -> str:
    """Python's numbers in a name depend on which other threads a rank has made."""
    return re.sub(r"\d+", "", thread.name)


def current_role() -> int:
    """0 for the main thread. Otherwise it follows from the thread's name, and its place among its like."""
    current = threading.current_thread()
    if current is threading.main_thread():
        return 0
    kind = _kind(current)
    if _POOLS.match(current.name):
        return zlib.crc32(kind.encode())
    with _lock:
        # These come in the order in which they were started.
        for thread in threading.enumerate():
            if _kind(thread) == kind and thread not in _numbers:
                _numbers[thread] = _counts[kind]
                _counts[kind] += 1
        return zlib.crc32(f"{kind} {_numbers[current]}".encode())
