"""Groups of ranks that run collectives among themselves."""

import weakref
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from horovod.common import _basics
from horovod.runner import _mpi

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]

# The engine has at most one set of the same ranks. These are the ids of those that the script has added, and
# of those that `torch.distributed` uses, by their ranks.
_added: dict[tuple[int, ...], int] = {}
_shared: dict[tuple[int, ...], int] = {}
_basics.membership_listeners.extend([_added.clear, _shared.clear])


class ProcessSet:
    """Some of the job's ranks. Register it with `init` or `add_process_set` before using it.

    Args:
        ranks_or_comm: Global ranks, or an mpi4py communicator.

    Raises:
        ValueError: It is neither of those.
    """

    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        if _mpi.is_communicator(ranks_or_comm):
            self.mpi_comm, ranks_or_comm = ranks_or_comm, []
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else [-1]
        if not all(isinstance(rank, Integral) and int(rank) >= 0 for rank in ranks):
            raise ValueError(f"A process set takes a list of ranks, not {ranks_or_comm!r}.")
        self._ranks = sorted(set(map(int, ranks)))
        # The set's id, and the number of the engine that gave it. `shutdown` voids the id.
        self._registration: tuple[int | None, int] = None, 0

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks, in ascending order."""
        return self._ranks

    @property
    def process_set_id(self) -> int | None:
        """None until it is registered, and again after `shutdown`."""
        number, engine = self._registration
        return number if engine == _basics.engine_number() else None

    def size(self) -> int | None:
        """How many members the set has, or None if it is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's index in the set, or None if the set is not registered.

        Raises:
            ValueError: This process is not a member.
        """
        if self.process_set_id is not None and not self.included():
            raise ValueError(f"Rank {_basics.rank()} is not a member of the provided process set.")
        return None if self.process_set_id is None else self.ranks.index(_basics.rank())

    def included(self) -> bool:
        """Whether this process is a member."""
        return _basics.rank() in self.ranks

    def _register(self) -> None:
        if _basics.is_elastic():
            raise ValueError("An elastic job has no process sets, because its ranks change.")
        for index, ranks in enumerate([self.ranks] if self.mpi_comm is None else self._parts()):
            number = _add(tuple(ranks))
            if index == 0 or _basics.rank() in ranks:
                self._ranks, self._registration = ranks, (number, _basics.engine_number())
        _registered.add(self)

    def _parts(self) -> list[list[int]]:
        """The ranks of each communicator. After a `Split` there are several, and all ranks register all."""
        theirs, ours = set(_mpi.world_ranks(self.mpi_comm)), _basics.launcher_ranks()
        if not theirs <= set(ours) or (theirs and ours[_basics.rank()] not in theirs):
            raise ValueError("A process set's communicator must be part of the job, as mpirun started it.")
        firsts = [-1] * len(ours)
        firsts[_basics.rank()] = min(theirs, default=-1)
        firsts = _basics.engine().allreduce_max("process_set.parts", firsts)
        if max(firsts) < 0:
            raise ValueError("A process set's communicator is MPI.COMM_NULL on every rank.")
        return [
            [rank for rank, its in enumerate(firsts) if its == first] for first in sorted({*firsts} - {-1})
        ]

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"
        )


class _GlobalProcessSet(ProcessSet):
    @property
    def process_set_id(self) -> int:
        return 0

    @property
    def ranks(self) -> list[int]:
        return list(range(_basics.size())) if _basics.is_initialized() else []

    def size(self) -> int:
        return _basics.size()

    def rank(self) -> int:
        return _basics.rank()

    def included(self) -> bool:
        return True


global_process_set = _GlobalProcessSet([])
_registered: weakref.WeakSet[ProcessSet] = weakref.WeakSet([global_process_set])


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a process set. Every rank must call this, member or not.

    Args:
        process_set: A set, or its global ranks.

    Returns:
        The registered set.

    Raises:
        ValueError: The ranks are not valid, or the job is elastic.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    registered = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    registered._register()
    return registered


def remove_process_set(process_set: ProcessSet) -> bool:
    """Retire a process set, and free its communicators. Every rank must call this.

    Args:
        process_set: The set to retire.

    Returns:
        False for the global set or one that is not registered, and otherwise True.

    Raises:
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    if not process_set.process_set_id:
        return False
    ranks = tuple(process_set.ranks)
    if ranks not in _shared:
        _basics.engine().remove_process_set(process_set.process_set_id)
    _added.pop(ranks, None)
    process_set._registration = None, 0
    return True


def _add(ranks: tuple[int, ...]) -> int:
    is_free = ranks in _shared and ranks not in _added
    _added[ranks] = _shared[ranks] if is_free else _basics.engine().add_process_set(ranks)
    return _added[ranks]


def _share(ranks: tuple[int, ...]) -> None:
    """Have a set of these ranks for as long as the membership lasts. Every rank must call this."""
    if ranks not in _shared:
        _shared[ranks] = _added.get(ranks) or _basics.engine().add_process_set(ranks)


def _registered_as(process_set_id: int | None) -> ProcessSet | None:
    known = (each for each in _registered if each.process_set_id is not None)
    return next((each for each in known if each.process_set_id == process_set_id), None)


def _ranks_of(process_set_id: int) -> list[int] | None:
    return None if (found := _registered_as(process_set_id)) is None else found.ranks


def _id_of(process_set: ProcessSet) -> int:
    """The id by which the engine knows the set. Raises ValueError if it is not registered."""
    number = 0 if process_set is global_process_set else getattr(process_set, "process_set_id", None)
    if number is None:
        raise ValueError(f"{process_set} is not a registered process set. Pass it to hvd.add_process_set.")
    return number
