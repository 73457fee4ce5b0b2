"""Trains elastically, and checks the sampler after each pass. Files in $FLAGS steer it."""

import os
import time
from pathlib import Path

import horovod.torch as hvd
import torch

SAMPLES, BATCH = 121, 2


def flag(name):
    return Path(os.environ.get("FLAGS", "/dev/shm"), name).exists()


print("pid", os.getpid())
hvd.init()
model = torch.nn.Linear(8, 1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
features = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, step=0, batches=[], done=False)
state.register_reset_callbacks([lambda: print("reset to rank", hvd.rank(), "of", hvd.size())])


@hvd.elastic.run
def train(state):
    while not state.done:
        for number, batch in enumerate(torch.utils.data.BatchSampler(sampler, BATCH, drop_last=False)):
            probe = torch.full([1 + flag("mismatch")], float(flag("no-commits")))
            commits = not hvd.allreduce(probe, name="probe").any()
            optimizer.zero_grad()
            model(features[batch]).square().mean().backward()
            optimizer.step()
            state.batches.append(hvd.allgather(torch.tensor([batch])).T.flatten().tolist())
            sampler.record_batch(number, BATCH)
            state.step += 1
            print("step", state.step, "of", hvd.size())
            if commits:
                state.commit()
            time.sleep(0.05)
        used = [index for batch in state.batches for index in batch]
        assert sorted(used[:SAMPLES]) == list(range(SAMPLES)), used
        assert len(used) - SAMPLES < len(state.batches[-1]), used
        state.done = any(hvd.allgather_object(flag("finish")))
        state.batches = []
        sampler.set_epoch(sampler.epoch + 1)


train(state)
print("weights", model.weight.tolist(), "after", state.step, "steps")
while flag("linger"):
    time.sleep(0.1)
