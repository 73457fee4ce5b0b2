"""This process's MPI: the launcher's library, or the one that mpi4py has loaded."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from horovod import _roundel
from horovod.common._environment import flag
from horovod.runner import _environment
from horovod.runner._environment import Launch, Launcher

_REMINDER_SECONDS = 60

# The process in which `init` has used MPI, and whether threads may call it at once.
_user: int | None = None
_multithreaded = False


def is_installed() -> bool:
    launch = _environment.current()
    families = [launch.launcher is Launcher.OPEN_MPI] if launch.is_mpi else [True, False]
    return mpi4py() is not None or any(map(_roundel.mpi_is_installed, families))


def is_enabled() -> bool:
    return _user is not None or (_environment.current().is_mpi and is_installed())


def is_multithreaded() -> bool:
    if _user is None:
        raise ValueError(
            "MPI has not been started; use hvd.init()." if is_enabled() else "MPI is not enabled."
        )
    return _multithreaded


def mpi4py() -> Any:
    """Its `MPI` module, if the script has imported it."""
    return sys.modules.get("mpi4py.MPI")


def is_communicator(value: object) -> bool:
    return mpi4py() is not None and isinstance(value, mpi4py().Comm)


def world_ranks(comm: Any) -> list[int]:
    """The ranks of an mpi4py communicator in `COMM_WORLD`."""
    if comm == mpi4py().COMM_NULL:
        return []
    group, world = comm.Get_group(), mpi4py().COMM_WORLD.Get_group()
    ranks: list[int] = mpi4py().Group.Translate_ranks(group, range(comm.Get_size()), world)
    group.Free()
    world.Free()
    return ranks


def start(launch: Launch) -> None:
    global _user, _multithreaded
    wanted = not flag("HOROVOD_MPI_THREADS_DISABLE")
    with watched(launch.rank):
        rank, size, _multithreaded, library = _roundel.mpi_start(launch.launcher is Launcher.OPEN_MPI, wanted)
    if (rank, size) != (launch.rank, launch.size):
        raise ValueError(
            f"mpirun started this process as rank {launch.rank} of {launch.size}, but {library} takes it for "
            f"rank {rank} of {size}. Set ROUNDEL_MPI_LIBRARY to the library that goes with that mpirun."
        )
    _user = os.getpid()


def adopt_mpi4py() -> None:
    global _user, _multithreaded
    _user, _multithreaded = os.getpid(), mpi4py().Query_thread() == mpi4py().THREAD_MULTIPLE
    if (launch := _environment.current()).is_mpi:
        # The ranks meet without this. It lets the engine send tensors through the same library.
        with suppress(ValueError):
            _roundel.mpi_start(launch.launcher is Launcher.OPEN_MPI, True)


@contextmanager
def watched(rank: int) -> Iterator[None]:
    """MPI waits in silence, and cannot be interrupted. So a thread speaks for it, and ends the process."""
    done, seconds = threading.Event(), _environment.start_timeout()
    deadline, limit = time.monotonic() + seconds, f"{seconds} s (HOROVOD_START_TIMEOUT)"

    def watch() -> None:
        while not done.wait(min(_REMINDER_SECONDS, deadline - time.monotonic())):
            if time.monotonic() < deadline:
                say(rank, "is still waiting in MPI for the other ranks to call hvd.init().")
            else:
                say(rank, f"gives up: some rank did not call hvd.init() within {limit}.")
                os._exit(1)

    threading.Thread(target=watch, name="roundel-start", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def say(rank: int, message: str) -> None:
    print(f"roundel: rank {rank} {message}\n", end="", file=sys.stderr, flush=True)


@atexit.register
def _finish() -> None:
    # Finalizing waits for all ranks. After an uncaught error, mpirun should end them instead.
    if _user == os.getpid() and (hasattr(sys, "ps1") or not hasattr(sys, "last_value")):
        _roundel.mpi_finish()
