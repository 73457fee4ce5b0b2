"""Cuts epochs into steps and micro-batches. Nothing here knows of ranks, or of a framework.

An epoch puts its samples in an order, and a micro-batch is a range of places in that order.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


def derive_seed(*parts: int | str) -> int:
    """64 bits that follow from `parts` alone, in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Order(NamedTuple):
    """What decides the order of an epoch's samples. Only that of a stream depends on the two sizes."""

    seed: int
    shuffle: bool
    batch_size: int
    micro_batch_size: int


class Settings(NamedTuple):
    """The arguments of `GlobalBatches` that all ranks must share."""

    batch_size: int
    micro_batch_size: int
    epochs: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    balance: bool

    @property
    def order(self) -> Order:
        return Order(self.seed, self.shuffle, self.batch_size, self.micro_batch_size)

    @property
    def micro_batches(self) -> int:
        """How many a full step has."""
        return -(-self.batch_size // self.micro_batch_size)


class Position(NamedTuple):
    """Where training stands between two steps."""

    step: int
    epoch: int
    # How many of the epoch's samples have been used.
    sample: int
    # An epoch keeps the order that it began with, so that new settings repeat no sample.
    order: Order


class MicroBatch(NamedTuple):
    """The samples from `start` to `stop` in an epoch's order."""

    order: Order
    epoch: int
    start: int
    stop: int

    @property
    def samples(self) -> int:
        return self.stop - self.start

    def seed(self, purpose: str) -> int:
        return derive_seed(self.order.seed, self.epoch, self.start, purpose)


class PlannedStep(NamedTuple):
    """One step of all ranks together."""

    start: Position
    end: Position
    samples: int
    micro_batch_size: int

    def micro_batches(self, numbers: Sequence[int]) -> list[MicroBatch]:
        """Those with these numbers. A short step lacks the highest."""
        _, epoch, first, order = self.start
        width, last = self.micro_batch_size, first + self.samples
        starts = (first + number * width for number in numbers)
        return [MicroBatch(order, epoch, start, min(start + width, last)) for start in starts if start < last]

    def seed(self, purpose: str) -> int:
        return derive_seed(self.start.order.seed, self.start.epoch, self.start.sample, "step", purpose)


class Schedule(NamedTuple):
    """All steps over a data set of `length` samples."""

    settings: Settings
    length: int

    def steps_in(self, samples: int) -> int:
        size = self.settings.batch_size
        return samples // size if self.settings.drop_last else -(-samples // size)

    def settle(self, position: Position) -> Position:
        """Go on to the next epoch if no step is left of this one. A new epoch takes the settings' order."""
        if position.sample == 0:
            return position._replace(order=self.settings.order)
        if self.steps_in(self.length - position.sample) == 0:
            return Position(position.step, position.epoch + 1, 0, self.settings.order)
        return position

    def step_at(self, position: Position) -> PlannedStep | None:
        """The step that follows a settled position, or None after the last epoch."""
        step, epoch, sample, order = position
        if self.settings.epochs is not None and epoch >= self.settings.epochs:
            return None
        samples = min(self.settings.batch_size, self.length - sample)
        end = self.settle(Position(step + 1, epoch, sample + samples, order))
        return PlannedStep(position, end, samples, self.settings.micro_batch_size)

    def micro_batches_from(self, step: PlannedStep | None, numbers: Sequence[int]) -> Iterator[MicroBatch]:
        """The micro-batches with these numbers, in `step` and all later ones."""
        # No number that an epoch's first step lacks is in any other.
        is_ever_used = bool(numbers) and numbers[0] * self.settings.micro_batch_size < self.length

        def steps(step: PlannedStep | None) -> Iterator[PlannedStep]:
            while step is not None and is_ever_used:
                yield step
                step = self.step_at(step.end)

        return itertools.chain.from_iterable(each.micro_batches(numbers) for each in steps(step))
