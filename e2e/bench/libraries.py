"""Each contender's allreduce and training, behind one interface. Horovod's own environment has Python 3.9."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.serving import Call
from gpu_check.workloads import Workload

Trained = tuple[nn.Module, torch.optim.Optimizer]
LOW_RANK = 4


def bind_to_a_core(rank: int, size: int) -> None:
    """Two ranks that spin on one core would wait for each other's turn."""
    cores = sorted(os.sched_getaffinity(0))
    if size <= len(cores) and "BENCH_UNBOUND" not in os.environ:
        os.sched_setaffinity(0, {cores[rank]})


class Horovod:
    def __init__(self, folder: Path) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self.batch_norm, self.compression = hvd.SyncBatchNorm, hvd.Compression.none

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce, op = self.hvd.allreduce_, self.hvd.Sum
        return lambda: allreduce(tensor, op=op)

    def distribute(self, workload: Workload) -> Trained:
        names = workload.model.named_parameters()
        return workload.model, self.hvd.DistributedOptimizer(workload.optimizer(), names, self.compression)


class Roundel(Horovod):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Real hosts share no core, but the kernel likes to run both ends of a socket on one.
        if self.hvd.local_size() == 1:
            bind_to_a_core(self.rank, self.size)


class Committing(Roundel):
    """It commits after each step."""


class Int8(Roundel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.compression = self.hvd.Compression.int8


class LowRank(Roundel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.compression = self.hvd.Compression.low_rank(LOW_RANK)


class GlooBatchNorm(nn.BatchNorm2d):
    """PyTorch's synchronized batch norm needs a GPU, so DDP gets Roundel's arithmetic on gloo."""

    @staticmethod
    @functools.cache
    def _on_gloo() -> Any:
        from horovod.torch import _batch_norm

        # In a group of their own, these sums do not queue behind the buckets.
        group = torch.distributed.new_group()

        def summed(tensor: torch.Tensor, op: object = None) -> torch.Tensor:
            torch.distributed.all_reduce(tensor, group=group)
            return tensor

        vars(_batch_norm).update(
            allreduce_=summed, _means_over_ranks=lambda own, count: summed(own.clone()) / count
        )
        return _batch_norm.normalise_over_ranks

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        output: torch.Tensor = self._on_gloo()(input, running, affine, self.momentum, self.eps)
        return output


class Gloo:
    batch_norm: type[nn.BatchNorm2d] = GlooBatchNorm

    def __init__(self, folder: Path) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = (folder / "store").as_uri()
        torch.distributed.init_process_group("gloo", store, world_size=self.size, rank=self.rank)

    def summer(self, tensor: torch.Tensor) -> Call:
        allreduce = torch.distributed.all_reduce
        return lambda: allreduce(tensor)

    def distribute(self, workload: Workload) -> Trained:
        options: dict[str, Any] = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
        return nn.parallel.DistributedDataParallel(workload.model, **options), workload.optimizer()


class PowerSgd(Gloo):
    def distribute(self, workload: Workload) -> Trained:
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

        # On gloo the hook's collectives can overtake each other, unless there is only one bucket.
        model = nn.parallel.DistributedDataParallel(workload.model, bucket_cap_mb=100)
        state = powerSGD_hook.PowerSGDState(None, LOW_RANK, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model, workload.optimizer()


class RoundelBackend(Gloo):
    """The same calls of torch.distributed, on Roundel's back end."""

    def __init__(self, folder: Path) -> None:
        import horovod.torch as hvd

        torch.distributed.init_process_group("roundel")
        self.rank, self.size = hvd.rank(), hvd.size()


class Alone(Gloo):
    """The same step with no communication, with the cores as busy."""

    batch_norm = nn.BatchNorm2d

    def distribute(self, workload: Workload) -> Trained:
        return workload.model, workload.optimizer()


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
