"""One rank of one contender. It runs the cases that the driver asks for, and sleeps in between."""

import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
from torch import nn

RANKS = 2
BATCH = 32

Trained = tuple[nn.Module, torch.optim.Optimizer]


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-3)


class Roundel:
    def __init__(self, folder: Path) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd = hvd
        self.rank = hvd.rank()

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        allreduce, op = self.hvd.allreduce_, self.hvd.Sum
        return lambda: allreduce(tensor, op=op)

    def distribute(self, model: nn.Module) -> Trained:
        return model, self.hvd.DistributedOptimizer(sgd(model), model.named_parameters())


class Alone(Roundel):
    """The same step with no communication, with both cores as busy."""

    def distribute(self, model: nn.Module) -> Trained:
        return model, sgd(model)


class Gloo:
    def __init__(self, folder: Path) -> None:
        self.rank = int(os.environ["HOROVOD_RANK"])
        torch.distributed.init_process_group(
            "gloo", (folder / "store").as_uri(), world_size=RANKS, rank=self.rank
        )

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        allreduce = torch.distributed.all_reduce
        return lambda: allreduce(tensor)

    def distribute(self, model: nn.Module) -> Trained:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), sgd(model)


class OpenMpi:
    def __init__(self, folder: Path) -> None:
        from mpi4py import MPI

        self.mpi = MPI
        self.rank = MPI.COMM_WORLD.rank

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        allreduce, in_place, array = self.mpi.COMM_WORLD.Allreduce, self.mpi.IN_PLACE, tensor.numpy()
        return lambda: allreduce(in_place, array)


def checked_allreduce(library: Any, size: int) -> Callable[[], object]:
    pattern = torch.arange(size // 4).remainder(251).float()
    tensor = pattern * (library.rank + 1)
    call: Callable[[], object] = library.summer(tensor)
    call()
    if not torch.equal(tensor, pattern * 3):
        raise SystemExit(f"wrong sum of {size} bytes")
    tensor.zero_()
    return call


def mlp() -> tuple[nn.Module, torch.Tensor]:
    hidden = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise([784, 2048, 2048, 2048])]
    return nn.Sequential(*hidden, nn.Linear(2048, 10)), torch.empty(BATCH, 784)


def resnet() -> tuple[nn.Module, torch.Tensor]:
    import torchvision

    return torchvision.models.resnet18(num_classes=10), torch.empty(BATCH, 3, 32, 32)


def checked_training_step(library: Any, name: str) -> Callable[[], object]:
    torch.manual_seed(0)
    plain, inputs = {"mlp": mlp, "resnet": resnet}[name]()
    model, optimizer = library.distribute(plain)
    torch.manual_seed(library.rank)
    inputs, labels = inputs.normal_(), torch.randint(10, (BATCH,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    # DDP and Roundel both settle their buckets in the first steps.
    for _ in range(3):
        step()
    weights = nn.utils.parameters_to_vector(plain.parameters()).detach()
    summed = weights.clone()
    library.summer(summed)()
    if torch.equal(summed, weights * RANKS) == isinstance(library, Alone):
        raise SystemExit("the ranks' weights must be equal if and only if their gradients are reduced")
    return step


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    library: Any = {"Roundel": Roundel, "Alone": Alone, "Gloo": Gloo, "OpenMpi": OpenMpi}[name](folder)
    line_up = library.summer(torch.zeros(1))
    prepared = None
    with Client(str(folder / "driver")) as driver:
        for case, calls in iter(driver.recv, None):
            if case != prepared:
                prepare: Any = checked_allreduce if isinstance(case, int) else checked_training_step
                prepared, call = case, prepare(library, case)
            # The other contenders have had the caches since the last turn.
            call()
            line_up()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            driver.send((time.perf_counter() - started) / calls)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
