"""Turns the order of calls, by which `torch.distributed` matches them, into names for the engine."""

import itertools
import threading

from horovod._roundel import Engine
from horovod.torch.distributed import _futures
from horovod.torch.distributed._futures import Origin
from horovod.torch.distributed._transfers import Transfer, describe
from horovod.torch.distributed._work import Work, conclude


class Sequence:
    """The collectives of one group, or the messages of one tag from one rank to another, in one membership.

    Its names recur, so that the engine's cache knows them and a timeline has few rows.

    Args:
        engine: The membership's.
        process_set_id: The ranks that take part.
        prefix: What its names begin with.
        capacity: How many calls may be in flight. A further one waits for the oldest.
    """

    def __init__(self, engine: Engine, process_set_id: int, prefix: str, capacity: int) -> None:
        self._engine, self._process_set_id = engine, process_set_id
        self._prefix, self._capacity = prefix, capacity
        self._numbers = itertools.count()
        # By name, the oldest first.
        self._in_flight: dict[str, Work] = {}
        # The threads that complete futures end calls too.
        self._lock = threading.Lock()

    def run(self, transfer: Transfer, seconds: float) -> Work:
        """Block, and drive the engine on this thread meanwhile."""
        name, tensors = self._next_name(), [*map(describe, transfer.inputs)]
        conclude(
            transfer,
            lambda: self._engine.run(transfer.operation, tensors, name, self._process_set_id),
            seconds,
        )
        self._settle_ended()
        return Work(transfer, Origin(self, name))

    def start(self, transfer: Transfer, seconds: float) -> Work:
        self._settle_ended()
        name, tensors = self._next_name(), [*map(describe, transfer.inputs)]
        handle = self._engine.submit(transfer.operation, tensors, name, self._process_set_id)
        work = Work(transfer, Origin(self, name), handle, seconds, lambda: self._forget(name))
        with self._lock:
            self._in_flight[name] = work
        return work

    def in_flight(self, limit: int | None = None) -> list[Work]:
        with self._lock:
            return [*itertools.islice(self._in_flight.values(), limit)]

    def _forget(self, name: str) -> None:
        with self._lock:
            self._in_flight.pop(name, None)

    def _next_name(self) -> str:
        if (origin := _futures.callback.origin) is not None and origin.group is self:
            name = f"{origin.name}.{next(origin.numbers)}"
        else:
            name = f"{self._prefix}{next(self._numbers) % self._capacity}"
        if (previous := self._in_flight.get(name)) is not None:
            previous.settle()
        return name

    def _settle_ended(self) -> None:
        """A script need not wait for a call, but its results must arrive and its memory be freed."""
        while oldest := self.in_flight(1):
            if not oldest[0].has_left_engine():
                return
            oldest[0].settle()
