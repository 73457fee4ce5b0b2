"""Counts training steps and the time that they took, and tells the launcher."""

import time
from typing import NamedTuple

from horovod._roundel import Session

_REPORT_EVERY_SECONDS = 5.0


class Reading(NamedTuple):
    """The work that led to a state. It is rolled back, synced and checkpointed with that state."""

    step: int = 0
    milliseconds: int = 0


class _Odometer:
    def __init__(self) -> None:
        self._step = 0
        self._seconds = 0.0
        self._last_step_at: float | None = None
        self._updated: set[int] = set()
        self._session: Session | None = None
        self._reported: tuple[int, float] | None = None
        self._undone = 0
        self._rolled_back = 0

    def attach(self, session: Session | None) -> None:
        """Report to `session` from the next step on. Only rank 0 has one."""
        self._session, self._reported = session, None

    def read(self) -> Reading:
        return Reading(self._step, round(self._seconds * 1000))

    def start_from(self, reading: Reading) -> None:
        self._step, self._seconds = reading.step, reading.milliseconds / 1000
        self._last_step_at = time.monotonic()

    def roll_back(self, reading: Reading) -> None:
        self._undone += max(self._step - reading.step, 0)
        self.start_from(reading)

    def count_update(self, optimizer: object) -> None:
        """Optimizers that take turns, as in a GAN, make one step together."""
        if not self._updated or id(optimizer) in self._updated:
            self._updated.clear()
            self._advance()
        self._updated.add(id(optimizer))

    def count_commit(self) -> None:
        """A commit stands for a step in a script that has no `DistributedOptimizer`."""
        if not self._updated:
            self._advance()

    def _advance(self) -> None:
        now = time.monotonic()
        took = now - (self._last_step_at or now)
        self._step, self._seconds, self._last_step_at = self._step + 1, self._seconds + took, now
        if self._reported is None:
            self._rolled_back, self._undone = self._undone, 0
            self._reported = self._step - 1, now - took
            self.report()
        elif now - self._reported[1] >= _REPORT_EVERY_SECONDS:
            self.report()

    def report(self) -> None:
        if self._reported is None or self._last_step_at is None or self._step <= self._reported[0]:
            return
        steps, seconds = self._step - self._reported[0], self._last_step_at - self._reported[1]
        self._reported = self._step, self._last_step_at
        if self._session is not None:
            per_hour = round(3600 * steps / seconds) if seconds > 0 else 0
            self._session.report_pace(*self.read(), per_hour, self._rolled_back)


odometer = _Odometer()
