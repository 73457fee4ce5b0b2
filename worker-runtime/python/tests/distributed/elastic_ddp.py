"""DDP models in `elastic.run`. Each step has the same samples at any size, so one process can check them.

Each argument, such as `plain:backward`, is a place where rank 0 dies once the job has all its ranks again.
"""

import os
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from horovod.common._basics import runtime
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

FULL_SIZE, CALM_STEPS, KILLS = 3, 3, sys.argv[1:]
STARTED = Path("started")
OPTIONS = {
    "plain": {},
    "views": {"gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
    "hook": {},
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, dtype=torch.float64) for _ in range(4))
        # With a buffer, the forward pass has a collective too.
        self.register_buffer("scale", torch.ones(1))

    def forward(self, hidden):
        # In this order, the buckets that DDP rebuilds have the sizes of a new worker's, and other contents.
        for layer in reversed(self.layers):
            hidden = layer(hidden).tanh()
        return hidden * self.scale


def build(seed):
    torch.manual_seed(seed)
    models = nn.ModuleDict({name: Model() for name in OPTIONS})
    return models, torch.optim.SGD(models.parameters(), 0.05, momentum=0.9)


def loss_of(model, step, rank, size):
    inputs = torch.randn(6, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return model(inputs[rank::size]).sub(0.5).square().mean()


def doubled(group, bucket):
    return allreduce_hook(group, bucket).then(lambda done: done.value() * 2)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


torch.set_num_threads(1)
dist.init_process_group("roundel")
everyone = dist.new_group()
dist.barrier()
if STARTED.exists():
    with pytest.raises(RuntimeError, match="all_reduce was called before"):
        dist.all_reduce(torch.ones(1))
# A worker that joins starts from other weights.
modules, optimizer = build(os.getpid() if STARTED.exists() else 0)
models = {
    name: DistributedDataParallel(modules[name], bucket_cap_mb=0.001, **options)
    for name, options in OPTIONS.items()
}
models["hook"].register_comm_hook(None, doubled)
# The state holds the modules inside the wrappers, and one wrapper.
state = hvd.elastic.TorchState(modules, optimizer, wrapped=models["plain"], step=0, kills=0)
pairs = []


@hvd.elastic.run
def train(state):
    rank, size, calm = dist.get_rank(), dist.get_world_size(), 0
    assert (
        (rank, size) == (hvd.rank(), hvd.size()) == (dist.get_rank(everyone), dist.get_world_size(everyone))
    )
    assert dist.get_process_group_ranks(everyone) == list(range(size))
    print(f"training at size {size}")
    if pairs and pairs[-1] != dist.GroupMember.NON_GROUP_MEMBER:
        with pytest.raises(RuntimeError, match="from before the job's ranks changed"):
            dist.barrier(pairs[-1])
    groups = [everyone, dist.new_group(), dist.new_group([0, size - 1])]
    pairs[:] = groups[-1:] if size > 2 else []
    while calm < CALM_STEPS or state.kills < len(KILLS):
        site = None
        if calm == CALM_STEPS:
            site = KILLS[state.kills] if rank == 0 else None
            state.kills += 1
            state.commit()
            STARTED.touch()
        optimizer.zero_grad()
        for name, model in models.items():
            if site == f"{name}:forward":
                die()
            elif site == f"{name}:backward":
                model.module.layers[-1].weight.register_hook(die)
            try:
                loss_of(model, state.step, rank, size).backward()
            except hvd.HorovodInternalError:
                print(f"lost a peer in {name}")
                raise
        optimizer.step()
        for group in groups:
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(ranks := torch.ones(1), group=group)
                assert ranks == dist.get_world_size(group)
        state.step += 1
        calm += size == FULL_SIZE
        # Not every step is committed, so the runtime must count the optimizer's.
        if state.step % 2:
            state.commit()
        if size < FULL_SIZE:
            time.sleep(0.1)


train(state)
assert runtime.step == state.step
expected, optimizer = build(0)
for step in range(state.step):
    optimizer.zero_grad()
    sum(loss_of(model, step, 0, 1) * (1 + (name == "hook")) for name, model in expected.items()).backward()
    optimizer.step()
torch.testing.assert_close(modules.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-9)
print("the weights are right")
dist.destroy_process_group()
