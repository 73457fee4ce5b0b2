"""One rank of one contender on PyTorch."""

from __future__ import annotations

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import libraries, models
from bench.serving import Call, SelfTimed, keep_freed_memory, serve
from gpu_check.workloads import CLASSES, Workload

TARGET_LOSS, MAX_STEPS = 0.5, 3000


def checked_allreduce(library: Any, size: int) -> Call:
    pattern = torch.arange(251.0).repeat(size // 1004 + 1)[: size // 4]
    tensor = pattern * (library.rank + 1)
    call: Call = library.summer(tensor)
    call()
    if not torch.equal(tensor, pattern * sum(range(library.size + 1))):
        raise SystemExit(f"wrong sum of {size} bytes")
    tensor.zero_()
    return call


class Training:
    """A model that takes steps on one batch."""

    def __init__(self, library: Any, name: str, argument: float) -> None:
        keep_freed_memory()
        torch.manual_seed(0)
        workload = models.build(name, argument, library.batch_norm)
        self.model, self.optimizer = library.distribute(workload)
        self._forward = torch.compile(self.model) if workload.is_compiled else self.model
        torch.manual_seed(library.rank)
        self._inputs = torch.randn(workload.batch_shape)
        self._labels = torch.randint(CLASSES, workload.batch_shape[:1])
        # DDP and Roundel both plan their buckets in the first step.
        for _ in range(2):
            self.step()
        _check_weights(library, workload)

    def step(self) -> None:
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self._forward(self._inputs), self._labels).backward()
        self.optimizer.step()


def _check_weights(library: Any, workload: Workload) -> None:
    weights = torch.stack([each.detach().flatten()[0] for each in workload.model.parameters()]).double()
    summed = weights.clone()
    library.summer(summed)()
    if torch.equal(summed, weights * library.size) == isinstance(library, libraries.Alone):
        raise SystemExit("the ranks' weights must be equal if and only if their gradients are reduced")


def training_step(library: Any, name: str, argument: float) -> Call:
    training = Training(library, name, argument)
    if not isinstance(library, libraries.Committing):
        return training.step
    state = library.hvd.elastic.TorchState(training.model, training.optimizer)

    def step_and_commit() -> None:
        training.step()
        state.commit()

    return step_and_commit


def saving(library: Any, name: str) -> SelfTimed:
    """A commit, or else a bare copy of as many bytes. Each finds the caches as a step leaves them."""
    training = Training(library, name, 0)
    if isinstance(library, libraries.Committing):
        save = library.hvd.elastic.TorchState(training.model, training.optimizer).commit
    else:
        moments = (each for state in training.optimizer.state.values() for each in state.values())
        size = sum(each.nbytes for each in (*training.model.state_dict().values(), *moments))
        save = functools.partial(torch.ones(size // 4).copy_, torch.ones(size // 4))

    def after_a_step() -> float:
        training.step()
        library.hvd.barrier()
        started = time.perf_counter()
        save()
        return time.perf_counter() - started

    return SelfTimed(after_a_step)


def time_to_target(library: Any, seed: int) -> SelfTimed:
    """The steps' seconds until the loss on held-out images is `TARGET_LOSS`. Evaluating does not count."""
    images, labels = models.fashion_mnist(Path(os.environ["ROUNDEL_TOOLS"], "data"))
    held_out = 2000

    def train() -> float:
        torch.manual_seed(seed)
        workload = models.classifier()
        model, optimizer = library.distribute(workload)
        torch.manual_seed(library.size * seed + library.rank)
        seconds = 0.0
        for _ in range(0, MAX_STEPS, 10):
            started = time.perf_counter()
            for batch in torch.randint(held_out, len(labels), (10, workload.batch_shape[0])):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            seconds += time.perf_counter() - started
            with torch.no_grad():
                loss = nn.functional.cross_entropy(workload.model(images[:held_out]), labels[:held_out])
            if loss <= TARGET_LOSS:
                _check_weights(library, workload)
                return seconds
        raise SystemExit(f"the loss is {loss} after {MAX_STEPS} steps")

    return SelfTimed(train)


def prepare(library: Any, case: Any) -> Call | SelfTimed:
    if isinstance(case, int):
        return checked_allreduce(library, case)
    name, argument = case
    if name == "saving":
        return saving(library, "transformer")
    return time_to_target(library, argument) if name == "to a target" else training_step(library, *case)


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    library: Any = getattr(libraries, name)(folder)
    serve(folder, functools.partial(prepare, library), library.summer(torch.zeros(1)))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
