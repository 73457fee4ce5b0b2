"""One rank of one contender. Rank 0 writes the seconds per call of each case to a JSON file."""

import argparse
import json
import os
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

RANKS = 2
BATCH = 32
SIZES = [4 << shift for shift in range(0, 25, 2)]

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


def total(library: Any, value: float) -> float:
    tensor = torch.tensor([value])
    library.summer(tensor)()
    return tensor.item()


def sample(library: Any, call: Callable[[], object], seconds: float, batches: int = 5) -> list[float]:
    """The mean time of a call in each of several batches, averaged over the ranks."""

    def timed(calls: int) -> float:
        total(library, 0.0)
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return total(library, time.perf_counter() - started) / RANKS / calls

    timed(3)
    calls = max(1, round(seconds / batches / timed(3)))
    return [timed(calls) for _ in range(batches)]


def allreduces(library: Any, seconds: float) -> dict[str, list[float]]:
    times = {}
    for size in SIZES:
        pattern = torch.arange(size // 4).remainder(251).float()
        tensor = pattern * (library.rank + 1)
        call = library.summer(tensor)
        call()
        if not torch.equal(tensor, pattern * 3):
            raise SystemExit(f"wrong sum of {size} bytes")
        tensor.zero_()
        times[str(size)] = sample(library, call, seconds)
    return times


def mlp() -> tuple[nn.Module, torch.Tensor]:
    widths = [784, 2048, 2048, 2048]
    hidden = [nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)]
    return nn.Sequential(*hidden, nn.Linear(2048, 10)), torch.empty(BATCH, 784)


def resnet() -> tuple[nn.Module, torch.Tensor]:
    import torchvision

    return torchvision.models.resnet18(num_classes=10), torch.empty(BATCH, 3, 32, 32)


def training_steps(library: Any, seconds: float) -> dict[str, list[float]]:
    return {
        "MLP, 10 M parameters": training_step(library, mlp, 10 * seconds),
        "ResNet-18 on 32 x 32": training_step(library, resnet, 10 * seconds),
    }


def training_step(
    library: Any, build: Callable[[], tuple[nn.Module, torch.Tensor]], seconds: float
) -> list[float]:
    torch.manual_seed(0)
    plain, inputs = build()
    model, optimizer = library.distribute(plain)
    torch.manual_seed(library.rank)
    inputs, labels = inputs.normal_(), torch.randint(10, (BATCH,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    times = sample(library, step, seconds)
    weights = nn.utils.parameters_to_vector(plain.parameters()).detach()
    doubled = weights.clone()
    library.summer(doubled)()
    if torch.equal(doubled, weights * RANKS) == isinstance(library, Alone):
        raise SystemExit("the ranks' weights must agree exactly when gradients are reduced")
    return times


def main() -> None:
    libraries = {library.__name__: library for library in [Roundel, Alone, Gloo, OpenMpi]}
    works = {work.__name__: work for work in [allreduces, training_steps]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    parser.add_argument("work", choices=works)
    parser.add_argument("seconds", type=float)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    library: Any = libraries[options.library](options.folder)
    times = works[options.work](library, options.seconds)
    if library.rank == 0:
        (options.folder / "times.json").write_text(json.dumps(times))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
