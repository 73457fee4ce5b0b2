"""DDP and FSDP2 end with the weights that they have on gloo."""

import os
from contextlib import nullcontext

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANK = int(os.environ["RANK"])


class Model(nn.Module):
    def __init__(self, sparse=False, skips=False, recomputes=False):
        super().__init__()
        self.skips, self.recomputes = skips, recomputes
        self.embedding = nn.Embedding(20, 16, sparse=sparse)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
        self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 1)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks[RANK if self.skips else 0 :]:
            hidden = checkpoint(block, hidden, use_reentrant=True) if self.recomputes else block(hidden)
        return self.head(self.norm(hidden))


def build(seed, **options):
    torch.manual_seed(seed)
    return Model(**options).double()


def train(model, steps=4, without_sync=nullcontext):
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(RANK)
    for _ in range(steps):
        optimizer.zero_grad()
        for context in (without_sync, nullcontext):
            with context():
                model(torch.randint(20, [8], generator=data)).sub(1).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "model_options, options",
    [
        ({}, {}),
        ({}, {"gradient_as_bucket_view": True}),
        ({}, {"static_graph": True}),
        ({"skips": True}, {"find_unused_parameters": True}),
        ({"sparse": True}, {}),
        ({"recomputes": True}, {}),
    ],
    ids=str,
)
def test_ddp(gloo, model_options, options):
    def run(group):
        # Each rank starts from other weights, and there are several buckets.
        model = build(RANK, **model_options)
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002, **options)
        return train(model, without_sync=nullcontext if model.static_graph else model.no_sync)

    torch.testing.assert_close(run(None), run(gloo), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("hook", ["fp16", "PowerSGD"])
def test_ddp_with_a_hook(gloo, hook):
    def run(group):
        model = DistributedDataParallel(build(RANK), process_group=group)
        if hook == "fp16":
            model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        else:
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model)

    tolerance = 1e-2 if hook == "fp16" else 1e-8
    torch.testing.assert_close(run(dist.group.WORLD), run(gloo), rtol=tolerance, atol=tolerance)


def test_ddp_with_uneven_inputs(gloo):
    def run(group):
        model = DistributedDataParallel(build(0), process_group=group, find_unused_parameters=True)
        with model.join():
            train(model, steps=RANK + 1)
        return model.state_dict()

    torch.testing.assert_close(run(None), run(gloo), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", ["plain", "static_graph", "find_unused_parameters", "recomputes", "hook"])
def test_a_lost_rank_fails_the_first_backward_pass_and_the_model_trains_in_the_next_engine(gloo, kind):
    def wrapped(group):
        options = {kind: True} if kind in ("static_graph", "find_unused_parameters") else {}
        model = build(0, recomputes=kind == "recomputes")
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.002, **options)
        if kind == "hook":
            model.register_comm_hook(group, default_hooks.allreduce_hook)
        return model

    model = wrapped(None)
    loss = model.eval()(torch.arange(8)).sum()
    hook = model.module.embedding.weight.register_hook(
        lambda _: dist.send(torch.ones(1), 2, gloo) if RANK == 0 else None
    )
    dist.barrier(gloo)
    if RANK != 2:
        with pytest.raises(hvd.HorovodInternalError):
            loss.backward()
    else:
        # Rank 0 says when it has reached the first layer, so its other buckets are in flight.
        dist.recv(torch.empty(1), 0, gloo)
    hvd.shutdown()
    dist.barrier(gloo)
    hook.remove()
    hvd.init()
    torch.testing.assert_close(train(model.train()), train(wrapped(gloo)), rtol=1e-10, atol=1e-10)


def test_fsdp2(gloo):
    def run(mesh):
        model = build(0).float()
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
        train(model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()
        return norm, [each.full_tensor() for each in model.parameters()]

    expected = run(DeviceMesh.from_group(gloo, "cpu"))
    for shape, names in [((3,), ("shard",)), ((3, 1), ("replicate", "shard"))]:
        torch.testing.assert_close(run(init_device_mesh("cpu", shape, mesh_dim_names=names)), expected)
