"""What the frameworks' `GlobalBatches` share: the position, and the ranks' agreement on it."""

import operator
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from horovod._roundel import Engine
from horovod.common import _elastic_loop
from horovod.common._basics import engine, rank
from horovod.common._batch_schedule import MicroBatch, Order, PlannedStep, Position, Schedule, Settings
from horovod.common._objects import allgather_among
from horovod.common._samples import samples_of
from horovod.common._sharing import Sharing
from horovod.common.exceptions import _MismatchError
from horovod.common.process_sets import global_process_set

# In one step of all ranks.
MAX_MICRO_BATCHES = 1 << 20

_NOT_IN_STATE = (
    "This GlobalBatches is not in the state of elastic.run, so its position would not follow a rollback, "
    "a join or a resume. Make it before the state, and pass it there as a keyword, such as batches=batches."
)


def seed_host_generators(seed: int) -> None:
    """Seed Python's and NumPy's global generators with 64 bits."""
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        # PyTorch has the same generator, and gives it the lower half.
        numpy.random.seed(seed >> 32)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def _differences(first: dict[str, Any], second: dict[str, Any]) -> tuple[str, str]:
    names = [name for name in first if first[name] != second[name]]
    in_first, in_second = (", ".join(f"{name}={each[name]}" for name in names) for each in (first, second))
    return in_first, in_second


class Share(NamedTuple):
    """This rank's part of one step."""

    schedule: Schedule
    step: PlannedStep
    numbers: list[int]

    def micro_batches(self) -> list[MicroBatch]:
        return self.step.micro_batches(self.numbers)

    def upcoming(self) -> Iterator[MicroBatch]:
        """These micro-batches, and this rank's of all later steps if the shares stay as they are."""
        return self.schedule.micro_batches_from(self.step, self.numbers)


class BaseGlobalBatches:
    """A subclass goes through `_shares`, reads from `_samples`, and weighs the gradients."""

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        micro_batch_size: int,
        epochs: int | None,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        balance: bool,
    ) -> None:
        self._samples = samples_of(dataset)
        # What this process's script asks for. The schedule has the settings that are in force.
        self._wanted = wanted = Settings(
            _integer("batch_size", batch_size, 1),
            _integer("micro_batch_size", micro_batch_size, 1),
            None if epochs is None else _integer("epochs", epochs, 0),
            bool(shuffle),
            _integer("seed", seed),
            bool(drop_last),
            bool(balance),
        )
        if wanted.micro_batches > MAX_MICRO_BATCHES:
            raise ValueError(
                f"A step may have {MAX_MICRO_BATCHES} micro-batches, not {wanted.micro_batches}. "
                "Raise micro_batch_size."
            )
        self._schedule = Schedule(wanted, self._samples.length)
        if self.steps_per_epoch == 0:
            raise ValueError(
                f"The data set has {self._samples.length} samples, which make no step"
                + (f" of {batch_size} with drop_last." if drop_last else ".")
            )
        self._position = Position(0, 0, 0, wanted.order)
        # The step that the script is in, unless a position has been loaded since it began.
        self._share: Share | None = None
        self._sharing: Sharing | None = None
        self._shared_for: tuple[Engine, Settings] | None = None
        self._is_saved = False

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return self._position.epoch

    @property
    def steps_done(self) -> int:
        """How many steps are done, in all epochs."""
        return self._position.step

    @property
    def steps_per_epoch(self) -> int:
        """How many steps a whole epoch has, at any number of ranks."""
        return self._schedule.steps_in(self._schedule.length)

    def __len__(self) -> int:
        """The steps of all epochs, with those that are done."""
        epochs, (step, epoch, sample, _) = self._schedule.settings.epochs, self._position
        if epochs is None:
            raise TypeError("With epochs=None, GlobalBatches has no end and so no len().")
        if epoch >= epochs:
            return step
        left_in_epoch = self._schedule.steps_in(self._schedule.length - sample)
        return step + left_in_epoch + (epochs - epoch - 1) * self.steps_per_epoch

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position and the settings, as plain data that is the same on all ranks."""
        self._is_saved = True
        return self._described()

    def _described(self) -> dict[str, Any]:
        return self._position._asdict() | {
            "order": self._position.order._asdict(),
            "settings": self._schedule.settings._asdict(),
            "samples": self._samples.length,
            "shards": self._samples.shards,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from an earlier position. Nothing before it is read.

        Args:
            state_dict: What `state_dict` returned there.

        Raises:
            ValueError: It is from the middle of an epoch over another data set.
        """
        order = Order(**state_dict["order"])
        position = Position(state_dict["step"], state_dict["epoch"], state_dict["sample"], order)
        then, now = state_dict["samples"], self._samples.length
        if position.sample and (then, state_dict["shards"]) != (now, self._samples.shards):
            raise ValueError(
                f"GlobalBatches stood within epoch {position.epoch} of a data set of {then} samples, and "
                f"this one has {'other shards' if then == now else now}. It cannot tell which are left. "
                "Bring the data set back, or start a new run with the weights from load_checkpoint."
            )
        self._schedule = Schedule(Settings(**state_dict["settings"]), now)
        self._position, self._share, self._is_saved = position, None, True

    def _shares(self) -> Iterator[Share]:
        """A collective. This rank's share of each step that is left. Going on counts a step as done."""
        if _elastic_loop.is_running() and not self._is_saved:
            raise RuntimeError(_NOT_IN_STATE)
        self._agree()
        while (step := self._schedule.step_at(self._position)) is not None:
            share = self._share = Share(self._schedule, step, self._current_sharing().numbers)
            yield share
            self._count_as_done(share)

    def _count_as_done(self, share: Share) -> None:
        """From now on, `state_dict` gives the position after this step."""
        if self._share is share:
            self._position = share.step.end

    def _current_sharing(self) -> Sharing:
        """Each membership begins with even shares."""
        settings = self._schedule.settings
        if self._sharing is None or self._shared_for != (engine(), settings):
            self._shared_for = engine(), settings
            self._sharing = Sharing(settings.micro_batches, settings.balance)
        return self._sharing

    def _agree(self) -> None:
        """New settings take effect once every rank has them, since an edit replaces workers one by one."""
        described = self._described()
        own = described.pop("settings") | described
        everyone = allgather_among((own, self._wanted), "GlobalBatches.position", global_process_set)
        for member, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0]:
                first, other = _differences(everyone[0][0], theirs)
                raise _MismatchError(
                    f"GlobalBatches has {first} on rank 0, and {other} on rank {member}. "
                    "Give it the same data set and arguments on every rank, and put it in the state."
                )
        if self._schedule.settings == self._wanted:
            return
        before, wanted = _differences(self._schedule.settings._asdict(), self._wanted._asdict())
        if any(theirs != self._wanted for _, theirs in everyone):
            warnings.warn(f"GlobalBatches keeps {before} until every rank asks for {wanted}.", stacklevel=4)
            return
        if rank() == 0:
            message = f"GlobalBatches goes on from step {self.steps_done} with {wanted}, and had {before}."
            warnings.warn(message, stacklevel=4)
        self._schedule = Schedule(self._wanted, self._samples.length)
        self._position = self._schedule.settle(self._position)
