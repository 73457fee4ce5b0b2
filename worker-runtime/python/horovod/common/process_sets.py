"""The set of all ranks, which is the only process set in this release."""

from horovod.common import _basics

__all__ = ["global_process_set"]


class _GlobalProcessSet:
    process_set_id = 0
    mpi_comm = None

    @property
    def ranks(self) -> list[int]:
        return list(range(_basics.size())) if _basics.is_initialized() else []

    def size(self) -> int:
        return _basics.size()

    def rank(self) -> int:
        return _basics.rank()

    def included(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"ProcessSet(process_set_id=0, ranks={self.ranks}, mpi_comm=None)"


global_process_set = _GlobalProcessSet()
