"""What only Python can lend the ranks to find each other: an mpi4py communicator, or torchrun's store."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral
from typing import Any

from horovod.runner import _mpi


@dataclass(frozen=True)
class Communicator:
    rank: int
    world_ranks: list[int]
    multithreaded: bool
    broadcast: Callable[[str], str]


def describe_comm(comm: Any) -> list[int] | Communicator:
    """The `comm` of `init`, as the runtime takes it. An empty list stands for all ranks."""
    if comm is None:
        return []
    if _mpi.is_communicator(comm):
        if not (world_ranks := _mpi.world_ranks(comm)):
            raise ValueError("comm is MPI.COMM_NULL. Call hvd.init() only on the ranks that take part.")
        multithreaded = _mpi.mpi4py().Query_thread() == _mpi.mpi4py().THREAD_MULTIPLE
        return Communicator(comm.Get_rank(), world_ranks, multithreaded, comm.bcast)
    ranks = list(comm) if isinstance(comm, Iterable) else None
    if ranks is None or not all(isinstance(rank, Integral) for rank in ranks):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.")
    return [int(rank) for rank in ranks]


class TorchStore:
    """The store of torchrun's agent."""

    def __init__(self, host: str, port: int, timeout: timedelta) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self._store = TCPStore(host, port, is_master=False, timeout=timeout)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None
