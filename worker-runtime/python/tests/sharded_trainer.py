"""Trains with FSDP2 on the CPU, on the same batches at any size. Variables say how, and what goes wrong."""

import os
import time

import horovod.torch as hvd
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

hvd.init()
torch.manual_seed(0)
# Five rows do not divide among the ranks, and two rows leave some with nothing.
layers = torch.nn.Linear(4, 12), torch.nn.Tanh(), torch.nn.Linear(12, 5), torch.nn.Linear(5, 2)
model = torch.nn.Sequential(*layers).double()
model[0].bias.requires_grad_(False)
if (sharding := os.environ.get("SHARDING", "fsdp")) != "none":
    torch.distributed.init_process_group("gloo")
    grid = (hvd.size(),) if sharding == "fsdp" else (2, hvd.size() // 2)
    mesh = init_device_mesh("cpu", grid, mesh_dim_names=("outer", "inner")[: len(grid)])
    if sharding == "tensor":
        plan = {
            "0": ColwiseParallel(),
            "2": RowwiseParallel(),
            "3": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["inner"], plan)
        mesh = mesh["outer"]
    fully_shard(model[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)


@hvd.elastic.run
def train(state):
    print("from step", state.step, "on", hvd.size(), flush=True)
    while state.step < int(os.environ["STEPS"]):
        optimizer.zero_grad()
        batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(state.step)).double()
        model(batch).square().mean().backward()
        optimizer.step()
        schedule.step()
        state.average = state.average.lerp(model[2].weight.detach(), 0.5)
        state.step += 1
        exec(os.environ.get("EACH", ""))
        state.commit()
        print("at step", state.step, flush=True)
        time.sleep(float(os.environ.get("PAUSE", 0)))


train(
    hvd.elastic.TorchState(model, optimizer, schedule=schedule, step=0, average=model[2].weight.detach() * 1)
)
if sharding != "none":
    torch.distributed.destroy_process_group()
