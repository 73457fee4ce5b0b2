"""Waiting: for the integers that stand for collectives in flight, and for the other ranks."""

import itertools
from collections import deque
from typing import Any

from horovod.common._basics import engine
from horovod.common._calls import InFlight
from horovod.common.process_sets import ProcessSet, _id_of, global_process_set

__all__ = ["barrier", "join", "poll", "synchronize"]

_in_flight: dict[int, InFlight[Any]] = {}
_numbers = itertools.count(1)
# The latest numbers whose handles were dropped, in case the script has kept only a copy of the number.
_dropped: deque[int] = deque(maxlen=4096)


class _Handle(int):
    """An integer that, when the script drops it, lets the collective run to its end and free its tensors."""

    __slots__ = ()

    def __del__(
        self, in_flight: dict[int, InFlight[Any]] = _in_flight, dropped: deque[int] = _dropped
    ) -> None:
        # The arguments outlive the module's names, which go first when Python exits.
        if in_flight.pop(self, None) is not None:
            dropped.append(int(self))

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __copy__(self) -> "_Handle":
        return self

    def __deepcopy__(self, memo: object) -> "_Handle":
        return self


def register(call: InFlight[Any]) -> int:
    number = next(_numbers)
    _in_flight[number] = call
    return _Handle(number)


def _find(handle: int) -> InFlight[Any] | None:
    if handle not in _in_flight and handle in _dropped.copy():
        raise ValueError(f"Handle {handle} was dropped, and its result with it. Keep the handle, not a copy.")
    return _in_flight.get(handle)


def poll(handle: int) -> bool:
    """Ask whether a collective has ended.

    Args:
        handle: What an `_async` call returned.

    Returns:
        Whether `synchronize` would return at once.

    Raises:
        ValueError: The handle is unknown, or has been synchronized or dropped.
    """
    if (call := _find(handle)) is None:
        raise ValueError(f"Handle {handle} was never made, or has been synchronized already.")
    return call.work.poll()


def synchronize(handle: int) -> Any:
    """Wait for a collective, and free its handle.

    Args:
        handle: What an `_async` call returned.

    Returns:
        The collective's result, or None for an unknown handle.

    Raises:
        ValueError: The script has dropped the handle, and kept only a copy of its number.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    if (call := _find(handle)) is None:
        return None
    try:
        return call.wait()
    finally:
        # After Ctrl-C the call is still in flight, and may be waited for again.
        if call.work.is_done():
            del _in_flight[handle]


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called this.

    Args:
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    engine().barrier(_id_of(process_set))


def join(device: int = -1) -> int:
    """Feed zeros to the others' allreduces until every rank has called this.

    Args:
        device: It changes nothing, because the zeros are in host memory.

    Returns:
        The last rank to join.

    Raises:
        HorovodInternalError: A rank is lost.
    """
    return engine().join()
