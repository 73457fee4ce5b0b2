"""`elastic.run`."""

import functools
import secrets
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from horovod.common._basics import (
    current_engine,
    current_session,
    enter_next_membership,
    is_elastic,
    rank,
    size,
)
from horovod.common._checkpoints.keeper import Keeper
from horovod.common._checkpoints.settings import Settings
from horovod.common._commits import last_commit
from horovod.common._odometer import Reading, odometer
from horovod.common.elastic import State
from horovod.common.exceptions import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    _IncurableError,
    _MisfitError,
)

S = TypeVar("S", bound=State)
P = ParamSpec("P")
T = TypeVar("T")

_keeper: Keeper | None = None
# Tells this launch from another with the same run id. Every rank takes that of rank 0.
_launch = secrets.randbits(62)


def run(func: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Make a training function go on when workers come or go. Its first argument is the state.

    After each change it is called again from the top, with the state as of the last commit.
    """

    @functools.wraps(func)
    def resilient(state: S, *args: P.args, **kwargs: P.kwargs) -> T:
        keeper = _keeper_for(state)
        loop = _train_through_changes if is_elastic() else _train_until_dismissed
        is_interrupted = False
        try:
            return loop(state, keeper, lambda: func(state, *args, **kwargs))
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            if keeper:
                keeper.stop(may_wait=not is_interrupted)

    return cast("Callable[Concatenate[S, P], T]", resilient)


def _keeper_for(state: State) -> Keeper | None:
    global _keeper
    if (settings := Settings.from_environment()) is None:
        return None
    obstacle = state._obstacle_to_export()
    if _keeper is not None and _keeper.state is not state:
        obstacle = "a run has one state, and elastic.run was given a second. Put all values into the first"
    if obstacle:
        raise ValueError(f"Cannot save checkpoints: {obstacle}.")
    _keeper = _keeper or Keeper(state, settings)
    return _keeper


def _catch_up(state: State, keeper: Keeper | None, needs_sync: bool) -> None:
    """Bring every rank to the state of rank 0, which at the start may come from a checkpoint."""
    global _launch
    resized = keeper is not None and rank() == 0 and keeper.resume(_launch) not in (None, size())
    reading = odometer.read() if rank() == 0 else Reading()
    any_needs_sync, any_resized, _launch, *numbers = current_engine().allreduce_max(
        "elastic.sync", [needs_sync, resized, _launch if rank() == 0 else 0, *reading]
    )
    if any_resized:
        state.on_reset()
    if any_needs_sync:
        state._commit_follows_sync = keeper is not None or is_elastic()
        try:
            state.sync()
        finally:
            state._commit_follows_sync = False
    odometer.start_from(Reading(*numbers))


def _train_until_dismissed(state: State, keeper: Keeper | None, train: Callable[[], T]) -> T:
    _catch_up(state, keeper, needs_sync=True)
    if keeper is None:
        # The ranks have the only copy of the state, so the operator must not restart them for an edit.
        current_session().report_synced(training=True)
        return train()
    state._commit_locally()
    keeper.start(_launch)
    try:
        result = train()
    except (HorovodInternalError, HostsUpdatedInterrupt) as error:
        if not current_session().is_dismissed():
            raise
        if isinstance(error, HostsUpdatedInterrupt):
            state._commit_locally()
        raise SystemExit(0) from None
    state._commit_together()
    return result


def _is_survivable(error: HorovodInternalError) -> bool:
    """A rank that cannot take over the state ends with the reason. The others go on without it."""
    if not isinstance(error, _MisfitError):
        return not isinstance(error, _IncurableError)
    if rank() == 0:
        print(f"roundel: {error} It is turned away.", file=sys.stderr)
    if rank() in error.obstacles:
        error.obstacles = {rank(): error.obstacles[rank()]}
        return False
    return True


def _train_through_changes(state: State, keeper: Keeper | None, train: Callable[[], T]) -> T:
    results: list[T] = []
    synced, needs_sync, changed = False, True, not current_session().is_admitted()
    while True:
        if changed:
            try:
                enter_next_membership(synced)
            except HorovodInternalError:
                # Only the last check failed here, and a rank that passed it has finished the job.
                if results:
                    break
                raise
        try:
            results.clear()
            if changed:
                state.on_reset()
            _catch_up(state, keeper, needs_sync)
            state._commit_locally()
            synced = True
            current_session().report_synced(training=True)
            if keeper:
                keeper.start(_launch)
            results.append(train())
            state._commit_together()
            # A rank that failed in the last step, or has just been admitted, must still find the others.
            state.check_host_updates()
            break
        except HorovodInternalError as error:
            if not _is_survivable(error):
                raise
            current_session().stop_engine()
            state.restore()
            odometer.roll_back(last_commit.reading)
            needs_sync = changed = True
        except HostsUpdatedInterrupt as interrupt:
            # Without a commit before it, a failure during the change would lose the steps since.
            state._commit_locally()
            needs_sync, changed = not interrupt.skip_sync, True
    current_session().report_synced(training=False)
    return results[0]
