"""Refuses an mpi4py whose MPI did not start the job.

Its `COMM_WORLD` would hold one process, so each rank would be rank 0 there, and sum only its own values.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from horovod._roundel import Launch
from horovod.runner import _mpi

_MODULE = "mpi4py.MPI"
_ALONE = (
    "mpi4py takes this process for the only one, because its MPI did not start the job. "
    "Start the script with that MPI's mpirun. If mpi4py is imported but never used, "
    "set MPI4PY_RC_INITIALIZE=0."
)


def _is_alone(mpi: Any) -> bool:
    return bool(mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size == 1)


class _ImportCheck:
    """A finder for `sys.meta_path`. Whether MPI knows the other ranks shows only once mpi4py has loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_check(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE and _is_alone(module):
                raise ImportError(_ALONE, name=_MODULE)

        spec.loader.exec_module = execute_and_check  # type: ignore[method-assign]
        return spec


_IMPORT_CHECK = _ImportCheck()


def check() -> None:
    """Raises `ValueError` if mpi4py is alone already, and makes a later import of it fail if it would be."""
    if Launch().size == 1:
        return
    if _is_alone(_mpi.mpi4py()):
        raise ValueError(_ALONE)
    if _IMPORT_CHECK not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORT_CHECK)
