"""One rank of one contender. It runs the cases that the driver asks for, and sleeps in between."""

from __future__ import annotations

import ctypes
import sys
import time
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import libraries, models
from bench.libraries import Call


def checked_allreduce(library: Any, size: int) -> Call:
    pattern = torch.arange(251.0).repeat(size // 1004 + 1)[: size // 4]
    tensor = pattern * (library.rank + 1)
    call: Call = library.summer(tensor)
    call()
    if not torch.equal(tensor, pattern * sum(range(library.size + 1))):
        raise SystemExit(f"wrong sum of {size} bytes")
    tensor.zero_()
    return call


def keep_freed_memory() -> None:
    """Otherwise luck decides which contender faults its gradients' pages in again at each step."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(most_mappings, 0)


def checked_training_step(library: Any, name: str, argument: float) -> Call:
    keep_freed_memory()
    torch.manual_seed(0)
    plain, inputs = models.build(name, argument)
    model, optimizer = library.distribute(plain)
    torch.manual_seed(library.rank)
    inputs, labels = inputs.normal_(), torch.randint(10, (len(inputs),))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    # DDP and Roundel both plan their buckets in the first step.
    for _ in range(2):
        step()
    weights = torch.stack([parameter.detach().flatten()[0] for parameter in plain.parameters()]).double()
    summed = weights.clone()
    library.summer(summed)()
    if torch.equal(summed, weights * library.size) == isinstance(library, libraries.Alone):
        raise SystemExit("the ranks' weights must be equal if and only if their gradients are reduced")
    return step


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    library: Any = getattr(libraries, name)(folder)
    line_up, prepared = library.summer(torch.zeros(1)), None
    with Client(str(folder / "driver")) as driver:
        for case, calls, warm_up in iter(driver.recv, None):
            if case != prepared:
                is_size, prepared = isinstance(case, int), case
                call = checked_allreduce(library, case) if is_size else checked_training_step(library, *case)
            # The other contenders have had the caches since the last turn.
            if warm_up:
                call()
            line_up()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            driver.send((time.perf_counter() - started) / max(calls, 1))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
