"""What ranks tell each other at the end of a backward pass and before a step, and what follows from it."""

import enum
import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from horovod.common._basics import engine, rank
from horovod.common._deadlocks import GRADIENT_EXCHANGE
from horovod.common._objects import allgather_among_present
from horovod.common.exceptions import _MismatchError
from horovod.common.process_sets import ProcessSet, _id_of

NO_SYNC_ADVICE = "Put a backward pass that only some ranks make under `with optimizer.no_sync():`."
_DIGEST_MODULUS = 1 << 62


class Activity(enum.IntEnum):
    """Where in its script a rank takes part in an exchange."""

    BACKWARD = enum.auto()
    SYNCHRONIZE = enum.auto()
    STEP = enum.auto()
    # The rank waits for another collective, and takes part from there.
    WAITING = enum.auto()
    # The same, where that ends its pass in another process set. A step can wait for it to end.
    ELSEWHERE = enum.auto()
    # The rank has been through its micro-batches of a step of `GlobalBatches`.
    ACCUMULATED = enum.auto()
    # It is in one of them, and waits for another collective.
    STUCK_IN_MICRO_BATCH = enum.auto()


class History(enum.IntEnum):
    """What has become of the gradients of the last pass, unless a step has followed it."""

    NONE = enum.auto()
    # The rank made no such pass, so it got them late and may have missed what the script did to them.
    MISSED = enum.auto()
    KEPT = enum.auto()
    EDITED = enum.auto()
    CLEARED = enum.auto()


class Scale(NamedTuple):
    """By how much the script has changed the norm of a share since its backward pass."""

    factor: float
    tolerance: float


class Tally(NamedTuple):
    """What a rank tells the others once it has been through its micro-batches."""

    step: int
    # What the script has recorded: for each name, a value and a number of samples for each micro-batch.
    records: dict[str, dict[int, tuple[float, int]]]


class Status(NamedTuple):
    """What one rank tells the others at the start of an exchange."""

    activity: Activity
    history: History
    # The numbers of the gradients that the rank has a share of, sent already or not.
    shares: list[int]
    # Those that its pass reached again after they were sent.
    again: list[int]
    has_unplanned: bool
    # A checksum of the buckets that were laid out in advance.
    layout: int
    # For `ACCUMULATED`.
    tally: Tally | None = None
    # For `ELSEWHERE`, the id of that set.
    other_set: int | None = None
    # The rest is for a step. `optimizer` and `values` are checksums, of numbers and of reduced gradients.
    optimizer: int = 0
    values: int = 0
    is_new_model: bool = False
    scales: dict[str, Scale] | None = None

    def digest(self) -> int:
        """A hash that is equal in every process. Texts and None hash differently, so they get a CRC."""
        rare = (
            zlib.crc32(repr((self.other_set, self.scales, self.tally)).encode())
            if self.scales or self.tally or self.other_set is not None
            else 0
        )
        step = self.optimizer, self.values, self.is_new_model
        return (
            hash(
                (
                    self.activity,
                    self.history,
                    tuple(self.shares),
                    tuple(self.again),
                    self.has_unplanned,
                    self.layout,
                    step,
                    rare,
                )
            )
            % _DIGEST_MODULUS
        )


Statuses = Mapping[int, Status]


def exchange(mine: Status, process_set: ProcessSet) -> Statuses:
    """Swap statuses, by rank. If one small allreduce shows that all are equal, only `mine` is returned."""
    digest = mine.digest()
    # One allreduce gives the largest and the smallest digest. The zeros of a joined rank change neither.
    bounds = [digest, _DIGEST_MODULUS - digest]
    if engine().allreduce_max(GRADIENT_EXCHANGE, bounds, _id_of(process_set)) == bounds:
        return {rank(): mine}
    return allgather_among_present(mine, "DistributedOptimizer.status", process_set)


def rank_in(statuses: Statuses, activity: Activity) -> int | None:
    return next((rank for rank, status in statuses.items() if status.activity is activity), None)


def require_same_global_step(statuses: Statuses) -> None:
    """Raises if the ranks are not in one inner loop of `GlobalBatches`. Their shares may then not match."""
    if len(statuses) == 1:
        return
    if (stuck := rank_in(statuses, Activity.STUCK_IN_MICRO_BATCH)) is not None:
        raise _MismatchError(
            f"Rank {stuck} waits for a collective in the inner loop of GlobalBatches, while others have gone "
            "on to the step's gradients. Ranks get different numbers of micro-batches, so call collectives "
            "and state.commit() after that loop. To average a value, use step.record and step.mean."
        )
    first = next(iter(statuses))
    for other, status in statuses.items():
        if status.layout != statuses[first].layout:
            raise _MismatchError(
                f"Ranks {first} and {other} have not begun the inner loop of GlobalBatches with the same "
                "parameters to train. Run that loop on every rank, and freeze the same layers on all."
            )
    tallies = {rank: status.tally.step for rank, status in statuses.items() if status.tally}
    if not tallies or rank_in(statuses, Activity.BACKWARD) is not None:
        return
    done, step = next(iter(tallies.items()))
    for other in statuses:
        if other not in tallies:
            raise _MismatchError(
                f"Rank {done} is at the end of the inner loop of GlobalBatches, and rank {other} waits for "
                "it outside that loop. Run the loop to its end on every rank, or skip it on all."
            )
        if tallies[other] != step:
            raise _MismatchError(
                f"GlobalBatches is at step {step} on rank {done}, and at step {tallies[other]} on rank "
                f"{other}. Skip a step on all ranks or on none."
            )


def require_consistent(statuses: Statuses) -> None:
    """Raises if the ranks' loops have diverged in a way that has no right result."""
    if len(statuses) == 1:
        return
    problem = _diverged_histories(statuses) or _diverged_steps(statuses) or _uneven_edits(statuses)
    if problem is not None:
        raise _MismatchError(problem)


def _diverged_histories(statuses: Statuses) -> str | None:
    """Finds an extra pass on some rank. Passes match in order, so it shows in what became of the result."""
    holders = {status.history: rank for rank, status in statuses.items()}
    holder = holders.get(History.KEPT, holders.get(History.EDITED))
    if holder is not None and History.CLEARED in holders:
        changer, verb = holders[History.CLEARED], "cleared"
    else:
        went_on = Activity.BACKWARD, History.EDITED
        editors = [rank for rank, status in statuses.items() if (status.activity, status.history) == went_on]
        if not editors or History.KEPT not in holders:
            return None
        changer, verb = editors[0], "changed"
    return (
        f"Rank {changer} has {verb} the gradients of a backward pass that rank {holder} still holds, "
        f"so their passes are out of step. {NO_SYNC_ADVICE} Skip a step on all ranks or on none."
    )


def _diverged_steps(statuses: Statuses) -> str | None:
    if rank_in(statuses, Activity.BACKWARD) is not None:
        return None
    stepping, waiting = rank_in(statuses, Activity.STEP), rank_in(statuses, Activity.WAITING)
    if stepping is not None and waiting is not None:
        return (
            f"Rank {stepping} is in optimizer.step(), and rank {waiting} waits for it in another collective. "
            "Call optimizer.step() on every rank, also on one that skips its backward pass."
        )
    return None


def _uneven_edits(statuses: Statuses) -> str | None:
    """Finds shares that were scaled differently. Only a common factor commutes with the reduction."""
    edits = {rank: status.scales for rank, status in statuses.items() if status.scales}
    some_are_fresh = rank_in(statuses, Activity.BACKWARD) is not None
    expected: dict[str, float] = {}
    for editor, scales in edits.items():
        for name, (factor, tolerance) in scales.items():
            if not math.isclose(
                factor, expected.setdefault(name, 1 if some_are_fresh else factor), rel_tol=tolerance
            ):
                return (
                    f'The gradient of "{name}" was changed on rank {editor} before it had been reduced, '
                    "because of no_sync() or backward_passes_per_step. Call optimizer.synchronize() before "
                    "you clip or change gradients, or after it if each rank is meant to change its own."
                )
    return None


def source_for_missed_pass(statuses: Statuses) -> int | None:
    """If some rank missed the last pass: one that did not, and whose gradients all should take."""
    if all(status.history is not History.MISSED for status in statuses.values()):
        return None
    passes_go_on = rank_in(statuses, Activity.BACKWARD) is not None
    for candidate, status in statuses.items():
        was_there = status.history in (History.KEPT, History.EDITED, History.CLEARED)
        # One that has come to its step may have clipped, too early for the passes that follow.
        if was_there and (status.activity is Activity.BACKWARD or not passes_go_on):
            return candidate
    return None
