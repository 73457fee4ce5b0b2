"""One rank of `bench.batches`. Rank 0 prints the seconds of each step, by contender, as JSON."""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common._sharing import MIN_PERIOD_SECONDS
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

MICRO_BATCH = 16
REPLAYED_SECONDS = 0.01


def wrapped(model: nn.Module) -> Any:
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.001), model.named_parameters())


def timed(steps: Iterator[None]) -> float:
    started = time.perf_counter()
    next(steps)
    return time.perf_counter() - started


def slow_worker(steps: int) -> dict[str, list[float]]:
    """Each micro-batch's compute is a sleep, so that four ranks need no four cores."""
    model = nn.Linear(256, 256)
    optimizer = wrapped(model)

    def train(slowness: int, balance: bool) -> Iterator[None]:
        data = torch.randn(4096, 256)
        for step in hvd.elastic.GlobalBatches(
            data, optimizer, 512, MICRO_BATCH, epochs=None, balance=balance
        ):
            optimizer.zero_grad()
            for inputs in step:
                time.sleep(REPLAYED_SECONDS * (slowness if hvd.rank() == 1 else 1))
                model(inputs).square().mean().backward()
            optimizer.step()
            yield

    running = {"even": train(1, True), "slow": train(3, False), "balanced": train(3, True)}
    noticed = time.monotonic() + 2 * MIN_PERIOD_SECONDS
    while hvd.broadcast_object(time.monotonic() < noticed):
        next(running["balanced"])
    return take_turns(running, steps)


def cost(steps: int, micro_batches: int, workers: int) -> dict[str, list[float]]:
    """A small convolutional network on images of 32 × 32, with real compute."""
    widths = itertools.pairwise([3, 32, 64, 128])
    blocks = (nn.Sequential(nn.Conv2d(*each, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for each in widths)
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(), nn.Linear(128 * 4 * 4, 10))
    optimizer, batch = wrapped(model), MICRO_BATCH * micro_batches * hvd.size()
    dataset = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, [4096]))

    def plain() -> Iterator[None]:
        sampler = DistributedSampler[int](dataset, hvd.size(), hvd.rank())
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(dataset, MICRO_BATCH, sampler=sampler, **options)
        loaded = itertools.chain.from_iterable(itertools.repeat(loader))
        while True:
            optimizer.zero_grad()
            for number, (inputs, targets) in enumerate(itertools.islice(loaded, micro_batches), 1):
                with nullcontext() if number == micro_batches else optimizer.no_sync():
                    loss = nn.functional.cross_entropy(model(inputs), targets)
                    (loss if micro_batches == 1 else loss / micro_batches).backward()
            optimizer.step()
            yield

    def global_batches() -> Iterator[None]:
        for step in hvd.elastic.GlobalBatches(
            dataset, optimizer, batch, MICRO_BATCH, epochs=None, num_workers=workers
        ):
            optimizer.zero_grad()
            for inputs, targets in step:
                nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            yield

    return take_turns({"plain": plain(), "global": global_batches()}, steps)


def take_turns(running: dict[str, Iterator[None]], steps: int) -> dict[str, list[float]]:
    """A turn is one step, so that a slow spell of the machine hits all. The first two warm up."""
    turns = [{name: timed(each) for name, each in running.items()} for _ in range(steps + 2)]
    return {name: [turn[name] for turn in turns[2:]] for name in running}


if __name__ == "__main__":
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    name, cases = sys.argv[1], json.loads(sys.argv[2])
    results = [slow_worker(*case) if name == "slow_worker" else cost(*case) for case in cases]
    if hvd.rank() == 0:
        print(json.dumps(results))
