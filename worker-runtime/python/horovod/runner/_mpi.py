"""This process's MPI: the launcher's library, or the one that mpi4py has loaded."""

import atexit
import sys
from typing import Any

from horovod import _roundel


def is_installed() -> bool:
    return mpi4py() is not None or _roundel.Launch().has_mpi_library()


def is_enabled() -> bool:
    return _roundel.mpi_is_multithreaded() is not None or (_roundel.Launch().is_mpirun and is_installed())


def is_multithreaded() -> bool:
    if (multithreaded := _roundel.mpi_is_multithreaded()) is None:
        raise ValueError(
            "MPI has not been started; use hvd.init()." if is_enabled() else "MPI is not enabled."
        )
    return multithreaded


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


@atexit.register
def _finish() -> None:
    # Finalizing waits for all ranks. After an uncaught error, mpirun should end them instead.
    if hasattr(sys, "ps1") or not hasattr(sys, "last_value"):
        _roundel.mpi_finish()
