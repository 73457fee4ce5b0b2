"""`elastic.run`."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from horovod.common._basics import current_session, enter_next_epoch
from horovod.common.elastic import State
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt, _MismatchError

S = TypeVar("S", bound=State)
P = ParamSpec("P")
T = TypeVar("T")


def run(func: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Make a training function go on when workers come or go. Its first argument is the state.

    After each change it is called again from the top, with the state as of the last commit.
    """

    @functools.wraps(func)
    def resilient(state: S, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_session().is_elastic():
            return _train_through_changes(state, lambda: func(state, *args, **kwargs))
        state.sync()
        return func(state, *args, **kwargs)

    return cast("Callable[Concatenate[S, P], T]", resilient)


def _train_through_changes(state: State, train: Callable[[], T]) -> T:
    results: list[T] = []
    synced, needs_sync, changed = False, True, not current_session().is_admitted()
    while True:
        if changed:
            try:
                enter_next_epoch(synced)
            except HorovodInternalError:
                # Only the last check failed here, and a rank that passed it has finished the job.
                if results:
                    break
                raise
        try:
            results.clear()
            if changed:
                state.on_reset()
            if current_session().any("elastic.sync", needs_sync):
                state.sync()
            state.save()
            synced = True
            current_session().report_synced(training=True)
            results.append(train())
            state.save()
            # A rank that failed in the last step, or has just been admitted, must still find the others.
            state.check_host_updates()
            break
        except _MismatchError:
            raise
        except HorovodInternalError:
            current_session().stop_engine()
            state.restore()
            needs_sync = changed = True
        except HostsUpdatedInterrupt as interrupt:
            # Without a commit before it, a failure during the change would lose the steps since.
            state.save()
            needs_sync, changed = not interrupt.skip_sync, True
    current_session().report_synced(training=False)
    return results[0]
