"""Each contender's allreduce and training, behind one interface. Horovod's own environment has Python 3.9."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

Call = Callable[[], object]
Trained = tuple[nn.Module, torch.optim.Optimizer]


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def bind_to_a_core(rank: int, size: int) -> None:
    """Two ranks that spin on one core would wait for each other's turn."""
    cores = sorted(os.sched_getaffinity(0))
    if size <= len(cores):
        os.sched_setaffinity(0, {cores[rank]})


class Horovod:
    def __init__(self, folder: Path) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce, op = self.hvd.allreduce_, self.hvd.Sum
        return lambda: allreduce(tensor, op=op)

    def distribute(self, model: nn.Module) -> Trained:
        return model, self.hvd.DistributedOptimizer(sgd(model), model.named_parameters())


class Roundel(Horovod):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Real hosts share no core, but the kernel likes to run both ends of a socket on one.
        if self.hvd.local_size() == 1:
            bind_to_a_core(self.rank, self.size)


class Gloo:
    def __init__(self, folder: Path) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = (folder / "store").as_uri()
        torch.distributed.init_process_group("gloo", store, world_size=self.size, rank=self.rank)

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce = torch.distributed.all_reduce
        return lambda: allreduce(tensor)

    def distribute(self, model: nn.Module) -> Trained:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), sgd(model)


class RoundelBackend(Gloo):
    """The same calls of torch.distributed, on Roundel's back end."""

    def __init__(self, folder: Path) -> None:
        import horovod.torch as hvd

        torch.distributed.init_process_group("roundel")
        self.rank, self.size = hvd.rank(), hvd.size()


class Alone(Gloo):
    """The same step with no communication, with the cores as busy."""

    def distribute(self, model: nn.Module) -> Trained:
        return model, sgd(model)


class Mpi:
    """Given the tensor in each call, as the others are. Its NumPy view is mpi4py's fastest way to it."""

    def __init__(self, folder: Path) -> None:
        from mpi4py import MPI

        self.mpi: Any = MPI
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        bind_to_a_core(self.rank, self.size)

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce, in_place = self.mpi.COMM_WORLD.Allreduce, self.mpi.IN_PLACE
        return lambda: allreduce(in_place, tensor.numpy())


class MpiOnView(Mpi):
    """Given a NumPy view that was made beforehand."""

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce, in_place, array = self.mpi.COMM_WORLD.Allreduce, self.mpi.IN_PLACE, tensor.numpy()
        return lambda: allreduce(in_place, array)
