"""Which rank gets which micro-batches of a step. A rank that is clearly and lastingly slower gets fewer."""

import heapq
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from horovod.common._basics import engine, rank, size

# Speeds are compared over a period of at least this many steps and seconds.
MIN_PERIOD_STEPS = 6
MIN_PERIOD_SECONDS = 3.0
# A rank is slow once even its best step of a period takes this many times the fastest rank's usual one.
_SLOW = 1.5
# It counts as slow until its usual step is under this.
_RECOVERED = 1.25
# Other shares round the gradients' sum otherwise and spoil what was read ahead, so they must gain this much.
_MIN_GAIN = 1.1
# A rank with no micro-batch shows no speed, so after this many periods it is tried again.
_MAX_IDLE_PERIODS = 50


class Pace(NamedTuple):
    """The time that one rank took for a micro-batch, over the steps of a period."""

    best: float
    usual: float


def deal(micro_batches: int, slowness: Sequence[float]) -> list[int]:
    """The rank of each micro-batch: the one that would finish it first. So a short step is even too."""
    finishes = sorted((each, owner) for owner, each in enumerate(slowness))
    owners = []
    for _ in range(micro_batches):
        finish, owner = finishes[0]
        heapq.heapreplace(finishes, (finish + slowness[owner], owner))
        owners.append(owner)
    return owners


def _duration(owners: Sequence[int], slowness: Sequence[float]) -> float:
    finishes = [0.0] * len(slowness)
    for owner in owners:
        finishes[owner] += slowness[owner]
    return max(finishes)


class Balancer:
    """Decides the shares from the ranks' paces. It reads no clock, so all ranks decide alike."""

    def __init__(self, micro_batches: int, ranks: int) -> None:
        self._slowness = [1.0] * ranks
        self._idle_periods = [0] * ranks
        self.owners = self._even = deal(micro_batches, self._slowness)

    def end_period(self, paces: Sequence[Pace | None]) -> None:
        fastest = min((pace.usual for pace in paces if pace is not None), default=0.0)
        for member, pace in enumerate(paces):
            self._idle_periods[member] = self._idle_periods[member] + 1 if pace is None else 0
            if pace is not None:
                stays_slow = self._slowness[member] > 1 and pace.usual > _RECOVERED * fastest
                is_slow = stays_slow or pace.best > _SLOW * fastest
                self._slowness[member] = pace.usual / fastest if is_slow else 1.0
            elif self._idle_periods[member] > _MAX_IDLE_PERIODS:
                self._slowness[member] = 1.0
        if max(self._slowness) == 1:
            self.owners = self._even
            return
        best = deal(len(self._even), self._slowness)
        if _duration(best, self._slowness) * _MIN_GAIN <= _duration(self.owners, self._slowness):
            self.owners = best


class Sharing:
    """This rank's share of each step, in one membership."""

    def __init__(self, micro_batches: int, balance: bool) -> None:
        self._balancer = Balancer(micro_batches, size())
        self._is_balancing = balance and size() > 1
        # The numbers of this rank's micro-batches, in ascending order.
        self.numbers = self._own_numbers()
        self._next_comparison = MIN_PERIOD_STEPS
        self._begin_period()

    def _own_numbers(self) -> list[int]:
        own = rank()
        return [number for number, owner in enumerate(self._balancer.owners) if owner == own]

    def _begin_period(self) -> None:
        self._began, self._steps = time.monotonic(), 0
        self._seconds: list[float] = []

    def record(self, seconds: float | None) -> None:
        """Note a step's time for each micro-batch, without waits for other ranks, or None if it had none.

        Every rank must call this at each step, since once or twice in a period it is a collective.
        """
        if not self._is_balancing:
            return
        self._steps += 1
        if seconds is not None:
            self._seconds.append(seconds)
        if self._steps < self._next_comparison:
            return
        paces, elapsed = self._gather_paces()
        # A tenth more, so that the next comparison is seldom too early.
        needed = math.ceil(1.1 * self._steps * MIN_PERIOD_SECONDS / elapsed)
        self._next_comparison = max(min(needed, 10 * self._steps), MIN_PERIOD_STEPS)
        if elapsed >= MIN_PERIOD_SECONDS:
            self._balancer.end_period(paces)
            self.numbers = self._own_numbers()
            self._begin_period()

    def _gather_paces(self) -> tuple[list[Pace | None], float]:
        """Each rank's pace, and the seconds that the period has lasted."""
        seconds = [0.0] * (2 * size()) + [time.monotonic() - self._began]
        if 2 * len(self._seconds) >= self._steps:
            seconds[2 * rank() : 2 * rank() + 2] = min(self._seconds), statistics.median(self._seconds)
        own = [math.ceil(each * 1e9) for each in seconds]
        *times, elapsed = engine().allreduce_max("allreduce.GlobalBatches.paces", own)
        pairs = zip(times[::2], times[1::2], strict=True)
        return [Pace(best, usual) if usual else None for best, usual in pairs], elapsed / 1e9
