"""This process's engine, and the calls that ask about its place in the job."""

import atexit
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from horovod._roundel import Engine, Session, use_in_kernels
from horovod.common import _build, _deadlocks
from horovod.common._odometer import odometer
from horovod.common.exceptions import HorovodInternalError, _is_lack_of_memory
from horovod.runner import _meeting

_NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."


class _Topology(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool


_session: Session | None = None
_engine: Engine | None = None
_topology: _Topology | None = None
_last_topology: _Topology | None = None
_engines_ended = 0
_launcher_ranks: list[int] = []
_starting = threading.Lock()


def init(comm: object = None, process_sets: Iterable[Any] | str | None = None) -> None:
    """Join the job, and wait for its other ranks. With no launcher this is rank 0 of 1.

    With `comm`, a list of the launcher's ranks or an mpi4py communicator, only those make up the job.
    """
    global _launcher_ranks
    sets: list[Any] = [] if process_sets in (None, "dynamic") else list(process_sets or ())
    if not all(hasattr(each, "_register") for each in sets):
        raise ValueError('process_sets must be a list of hvd.ProcessSet, or "dynamic".')
    with _starting:
        if _topology is not None:
            return
        _build.look_for_nccl_on_python_path()
        place, _launcher_ranks = _meeting.enter(comm)
        _enter(Session(_frameworks(), place, _launcher_ranks))
        try:
            for each in sets:
                each._register()
        except ValueError:
            shutdown()
            raise


def _frameworks() -> list[tuple[str, str]]:
    loaded = ((name, sys.modules.get(name)) for name in ("torch", "tensorflow", "keras", "tf_keras", "mxnet"))
    return [
        (name, str(module.__version__))
        for name, module in loaded
        if module and hasattr(module, "__version__")
    ]


def launcher_ranks() -> list[int]:
    """What the launcher calls each rank. It differs only after `init(comm=...)`."""
    return _launcher_ranks or list(range(size()))


def last_rank_and_size() -> tuple[int, int] | None:
    """Also after `shutdown`."""
    return None if _last_topology is None else (_last_topology.rank, _last_topology.size)


def engine_number() -> int:
    """It changes with each `shutdown`."""
    return _engines_ended


def _enter(entered: Session) -> None:
    global _session, _engine, _topology, _last_topology
    _session, _topology = entered, _Topology(*entered.topology())
    _last_topology = _topology
    _engine = entered.engine()
    _engine.on_deadlock(_deadlocks.NAMES, _deadlocks.resolve)
    use_in_kernels(_engine)
    odometer.attach(entered if _topology.rank == 0 else None)


def enter_next_membership(synced: bool) -> None:
    """Wait for the next membership. A process that is not in it exits."""
    successor = current_session().successor(synced, odometer.read().step)
    if successor is None:
        raise SystemExit(0)
    _enter(successor)


@atexit.register
def shutdown() -> None:
    """Stop the engine. Collectives that are pending on any rank fail."""
    global _session, _engine, _topology, _engines_ended
    ending, _session, _topology, _engines_ended = _session, None, None, _engines_ended + 1
    _engine = None
    if ending is not None:
        use_in_kernels(None)
        # Python sets this when an exception ends the script.
        if _is_lack_of_memory(getattr(sys, "last_value", None)):
            ending.report_out_of_memory()
        odometer.report()
        odometer.attach(None)
        ending.shut_down()


def _leave_engine_to_parent() -> None:
    """A forked child, such as a data loader, still knows its parent's rank."""
    global _session, _engine
    if _session is not None:
        _session.disown()
        _session = _engine = None
        odometer.attach(None)


os.register_at_fork(after_in_child=_leave_engine_to_parent)


def engine() -> Engine:
    """The engine for a collective. A process that has come to join is admitted first."""
    if _engine is not None and not _engine.is_admitted():
        enter_next_membership(synced=False)
    return current_engine()


def current_engine() -> Engine:
    """The engine as it is, admitted or not. Each membership has its own."""
    return _engine or current_session().engine()


def is_elastic() -> bool:
    """Whether the job can change its membership."""
    return current_session().is_elastic()


def current_session() -> Session:
    if _session is None:
        forked = "A forked process cannot run collectives. Call them in the process that called hvd.init()."
        raise HorovodInternalError(_NOT_INITIALIZED if _topology is None else forked)
    return _session


def _place() -> _Topology:
    if _topology is None:
        raise ValueError(_NOT_INITIALIZED)
    return _topology


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return _topology is not None


def rank() -> int:
    """This process's number in the job."""
    return _place().rank


def size() -> int:
    """How many processes the job has."""
    return _place().size


def local_rank() -> int:
    """This process's number in its worker."""
    return _place().local_rank


def local_size() -> int:
    """How many processes this worker has."""
    return _place().local_size


def cross_rank() -> int:
    """This worker's number among those that have this local rank."""
    return _place().cross_rank


def cross_size() -> int:
    """How many workers have this local rank."""
    return _place().cross_size


def is_homogeneous() -> bool:
    """Whether all workers have equally many processes."""
    return _place().homogeneous
