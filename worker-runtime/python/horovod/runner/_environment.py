"""Which launcher started this process, by the variables that it set."""

import os
import re
from enum import Enum, auto
from typing import NamedTuple

# Slurm numbers the batch script, and the shell of salloc, as steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
_START_TIMEOUT = 1800


class Launcher(Enum):
    AGENT = auto()
    """horovodrun, a HorovodJob, or none at all."""
    OPEN_MPI = auto()
    MPICH = auto()
    TORCH = auto()
    SLURM = auto()


class Launch(NamedTuple):
    launcher: Launcher
    rank: int
    size: int
    one_machine: bool

    @property
    def is_mpi(self) -> bool:
        return self.launcher in (Launcher.OPEN_MPI, Launcher.MPICH)


def number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}.")
    return int(text)


def start_timeout() -> int:
    return min(number("HOROVOD_START_TIMEOUT", _START_TIMEOUT), 2**31)


def _read(launcher: Launcher, rank_variable: str, size_variable: str, local_size_variable: str) -> Launch:
    size = number(size_variable)
    if size > 1 and rank_variable not in os.environ:
        raise ValueError(
            f"{size_variable} says that the job has {size} ranks, but {rank_variable} is not set."
        )
    rank = number(rank_variable, 0)
    if rank >= size:
        raise ValueError(f"{rank_variable} is {rank}, but {size_variable} is only {size}.")
    return Launch(launcher, rank, size, size == 1 or os.environ.get(local_size_variable) == str(size))


def current() -> Launch:
    """Launchers nest, as torchrun or mpirun within srun. The innermost one counts."""
    names = {name for name, value in os.environ.items() if value}
    torch = Launcher.TORCH, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    in_step = "SLURM_STEP_NUM_TASKS" in names and number("SLURM_STEP_ID", 0) < _SPECIAL_STEPS
    if "TORCHELASTIC_RUN_ID" in names:
        return _read(*torch)
    if "ROUNDEL_AGENT_TOKEN" in names:
        return Launch(Launcher.AGENT, number("HOROVOD_RANK", 0), number("HOROVOD_SIZE", 1), False)
    if "OMPI_COMM_WORLD_SIZE" in names:
        return _read(
            Launcher.OPEN_MPI, *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE"))
        )
    if "MV2_COMM_WORLD_SIZE" in names:
        return _read(Launcher.MPICH, *(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE")))
    # srun may set PMI's variables too, with no MPI installed. Only mpirun adds the local ones.
    if "PMI_SIZE" in names and ("MPI_LOCALNRANKS" in names or not in_step):
        return _read(Launcher.MPICH, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if "WORLD_SIZE" in names and ({"RANK", "MASTER_ADDR"} <= names or not in_step):
        return _read(*torch)
    if in_step:
        return _read(Launcher.SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
    if number("HOROVOD_SIZE", 1) > 1:
        raise ValueError(
            "HOROVOD_SIZE is set, but not by Roundel's horovodrun, so each process would train alone. "
            "Start the script with horovodrun, mpirun, srun or torchrun."
        )
    return Launch(Launcher.AGENT, 0, 1, True)


def unused_slurm_tasks(launch: Launch) -> int:
    """How many tasks of its allocation a batch script leaves idle, by running Python without a launcher."""
    is_alone = launch.launcher is Launcher.AGENT and "ROUNDEL_AGENT_TOKEN" not in os.environ
    return max(number("SLURM_NTASKS", 1) - 1, 0) if is_alone else 0


def required(variable: str) -> str:
    if not os.environ.get(variable):
        raise ValueError(f"{variable} is not set, so the ranks cannot find each other.")
    return os.environ[variable]


def first_node(node_list: str) -> str:
    """Of one of Slurm's lists, such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
