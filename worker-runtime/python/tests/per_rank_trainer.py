"""Logs what each rank draws and reads, and brings about the faults in $PLAN itself.

The plan's `kills` gives the rank to die in a step, and `sizes` the size that the job has from a step on.
With `stop_at` the script commits only once, and is stopped after that step.
"""

import copy
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import horovod.numpy as hvd
import numpy
from horovod.common.elastic import State
from horovod.numpy.elastic import NumpyState, PerRank

PLAN = json.loads(os.environ["PLAN"])
STEPS = PLAN.get("steps", 12)


def await_size(state):
    wanted = PLAN.get("sizes", {}).get(str(state.step))
    if wanted and hvd.rank() == 0:
        Path("new").write_text("\n".join(PLAN["hosts"][:wanted]))
        Path("new").replace("hosts")
    while wanted and hvd.size() != wanted:
        state.check_host_updates()
        time.sleep(0.02)


def end_step(state, row):
    state.log.append(row | {"step": state.step, "python": random.random(), "numpy": numpy.random.normal()})
    killed = Path(f"killed-{state.step}")
    if PLAN.get("kills", {}).get(str(state.step)) == hvd.rank() and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    state.step += 1
    if "stop_at" not in PLAN or state.step == 1:
        state.commit()
        return
    if state.step > PLAN["stop_at"]:
        os.kill(os.getppid(), signal.SIGTERM)
        while True:
            state.check_host_updates()
            time.sleep(0.02)


def read(iterators):
    """The next batch of each, or nothing once all have ended."""
    batches = {name: next(each, None) for name, each in iterators.items()}
    assert len({each is None for each in batches.values()}) == 1, batches
    return {name: each.tolist() for name, each in batches.items() if each is not None}


class StepState(State):
    """It knows nothing of what differs by rank."""

    def __init__(self, **values):
        super().__init__(hvd.broadcast_object, hvd.rank)
        for name, value in values.items():
            setattr(self, name, value)
        self.save()

    def save(self):
        self.saved = copy.deepcopy({"step": self.step, "shared": self.shared.getstate()})

    def restore(self):
        self.import_commit(self.saved)

    def sync(self):
        self.import_commit(hvd.broadcast_object({"step": self.step, "shared": self.shared.getstate()}))

    def export_commit(self):
        return self.saved

    def import_commit(self, values):
        self.step = values["step"]
        self.shared.setstate(values["shared"])


def with_numpy(kind):
    own, shared = numpy.random.default_rng(SEED), random.Random(100 + SEED)
    state = kind(step=0, shared=shared, own=PerRank(own), log=PerRank([]), total=PerRank(numpy.zeros(2)))
    state.register_reset_callbacks([random.random, numpy.random.random, own.random])
    if kind is NumpyState:
        state.register_reset_callbacks([shared.random])

    def train(state):
        while state.step < STEPS:
            await_size(state)
            state.total += hvd.rank()
            end_step(state, {"own": own.random(), "shared": shared.random()})

    return state, train


def with_torch():
    import horovod.torch
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data[hvd.rank() :: hvd.size()])

    def rebuild():
        state.rebuilt = StatefulDataLoader(data[hvd.rank() :: hvd.size()], 2, shuffle=True)

    torch.manual_seed(SEED)
    data, place = range(8 * hvd.size()), (hvd.size(), hvd.rank())
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = horovod.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    samplers = DistributedSampler(data, *place), StatefulDistributedSampler(data, *place)
    elastic = horovod.torch.elastic.ElasticSampler(data)
    loaders = {
        "distributed": StatefulDataLoader(data, 2, sampler=samplers[0], num_workers=2),
        "stateful": StatefulDataLoader(data, 2, sampler=samplers[1]),
        "shuffled": StatefulDataLoader(
            data, 2 * hvd.size(), shuffle=True, num_workers=1, persistent_workers=True
        ),
        "streamed": StatefulDataLoader(Stream(), 2),
    }
    noise = torch.Generator().manual_seed(7)
    state = horovod.torch.elastic.TorchState(
        model,
        optimizer,
        **loaders,
        rebuilt=StatefulDataLoader(data[hvd.rank() :: hvd.size()], 2, shuffle=True),
        elastic=elastic,
        noise=noise,
        error=PerRank(torch.zeros(2)),
        log=PerRank([]),
        step=0,
    )
    state.register_reset_callbacks([rebuild, lambda: torch.rand(1)])

    def train(state):
        while state.step < STEPS:
            for sampler in samplers:
                sampler.set_epoch(elastic.epoch)
            everyone = {"elastic": DataLoader(data, 2, sampler=elastic), "rebuilt": state.rebuilt} | loaders
            iterators = {name: iter(each) for name, each in everyone.items()}
            while batches := read(iterators):
                # The ranks draw different amounts from the generator that they began alike.
                state.error += torch.rand(2 + hvd.rank(), generator=noise)[:2]
                optimizer.zero_grad()
                model(torch.tensor(batches["distributed"]) + state.error).square().sum().backward()
                optimizer.step()
                elastic.record_batch(0, 2)
                end_step(state, batches | {"weights": model[0].weight.tolist()})
                if state.step == STEPS:
                    return
            elastic.set_epoch(elastic.epoch + 1)

    return state, train


def with_loaders(names):
    from horovod.torch.elastic import ElasticSampler
    from torch.utils.data import DistributedSampler
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    data, place = range(24), (hvd.size(), hvd.rank())
    workers = {"num_workers": 1, "persistent_workers": True}
    makers = {
        "distributed": lambda: StatefulDataLoader(
            data, 1, sampler=DistributedSampler(data, *place), **workers
        ),
        "stateful": lambda: StatefulDataLoader(data, 1, sampler=StatefulDistributedSampler(data, *place)),
        "elastic": lambda: StatefulDataLoader(data, 1, sampler=ElasticSampler(data), **workers),
        "whole": lambda: StatefulDataLoader(data, 1),
        "shard": lambda: StatefulDataLoader(data[hvd.rank() :: hvd.size()], 1),
    }
    loaders = {name: makers[name]() for name in names}

    def train(state):
        while state.step < STEPS:
            for loader in loaders.values():
                if isinstance(loader.sampler, DistributedSampler):
                    loader.sampler.set_epoch(state.epoch)
            await_size(state)
            iterators = {name: iter(each) for name, each in loaders.items()}
            while batches := read(iterators):
                if "elastic" in loaders:
                    loaders["elastic"].sampler.record_batch(0, 1)
                end_step(state, batches | {"epoch": state.epoch})
                if state.step == STEPS:
                    return
                await_size(state)
            state.epoch += 1
            if "elastic" in loaders:
                loaders["elastic"].sampler.set_epoch(state.epoch)

    return NumpyState(loaders=loaders, step=0, epoch=0, log=PerRank([])), train


hvd.init()
# With `first_seed`, every worker that joins is seeded like rank 0.
is_joiner = Path("begun").exists()
SEED = 0 if PLAN.get("in_step") or (PLAN.get("first_seed") and is_joiner) else hvd.rank()
random.seed(SEED)
numpy.random.seed(SEED)
match sys.argv[1].split():
    case ["numpy"]:
        state, train = with_numpy(NumpyState)
    case ["subclass"]:
        state, train = with_numpy(StepState)
    case ["torch"]:
        state, train = with_torch()
    case ["loaders", *names]:
        state, train = with_loaders(names)


@hvd.elastic.run
def begin(state):
    Path("begun").touch()
    train(state)


begin(state)
Path(f"rank-{hvd.rank()}").write_text(json.dumps(state.log))
