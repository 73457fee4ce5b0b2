"""Trains with GlobalBatches, dropout, augmentation, clipping and a schedule, and waits for its faults."""

import argparse
import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import horovod.torch as hvd
import numpy
import torch
from torch import nn

# A step has six micro-batches, of which one is short. An epoch's last step has three.
SHARD_LENGTHS = [3, 5, 0, 2, 6, 4] * 5
BATCH, MICRO_BATCH, STEPS_PER_COMMIT = 22, 4, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--streamed", action="store_true")
parser.add_argument("--dtype", default="float64")
parser.add_argument("--width", type=int, default=6)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--even", action="store_true", help="keeps the shares even")
parser.add_argument("--sizes", type=json.loads, default=[], help="[step, size]: it waits there for that size")
parser.add_argument("--kills", type=json.loads, default=[], help="[step, rank, place]: each happens once")
args = parser.parse_args()
sizes = dict(args.sizes)


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def sample(index):
    features = torch.randn(8, generator=torch.Generator().manual_seed(index))
    noise = random.random() + numpy.random.rand() + torch.rand(8)
    return features + 0.1 * noise, features[:2].sin()


class Indexed:
    def __len__(self):
        return sum(SHARD_LENGTHS)

    def __getitem__(self, index):
        return sample(index)


class Streamed:
    shard_lengths = SHARD_LENGTHS

    def read_shard(self, shard, start):
        # Like a compressed file it cannot seek, and it draws random numbers for what it skips.
        for offset in range(SHARD_LENGTHS[shard]):
            value = sample(sum(SHARD_LENGTHS[:shard]) + offset)
            if offset >= start:
                yield value


class Model(nn.Module):
    """Its middle layers are used only now and then, so each membership meets them in another order."""

    def __init__(self, width):
        super().__init__()
        self.first, self.wide, self.last = nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 2)
        self.sometimes = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 1 + width // 16), nn.Linear(1 + width // 16, width))
            for _ in range(4)
        )

    def forward(self, inputs):
        hidden = self.wide(nn.functional.dropout(self.first(inputs).tanh(), 0.2)).tanh()
        for layer in self.sometimes:
            if random.random() < 0.15:
                hidden = hidden + layer(hidden)
        return self.last(hidden)


class Killer:
    """It is in the state so that it can strike during a commit."""

    step = None

    def at(self, place):
        kill = [self.step, hvd.rank(), place]
        if kill in args.kills and not (mark := Path(f"killed-{args.kills.index(kill)}")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        self.at("commit")
        return {}

    def load_state_dict(self, state):
        self.step = None


say("pid", os.getpid())
hvd.init()
torch.set_num_threads(1)
torch.set_default_dtype(getattr(torch, args.dtype))
torch.manual_seed(0)
model, killer = Model(args.width), Killer()
model.first.weight.register_hook(lambda _: killer.at("backward"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
batches = hvd.elastic.GlobalBatches(
    Streamed() if args.streamed else Indexed(),
    optimizer,
    batch_size=BATCH,
    micro_batch_size=MICRO_BATCH,
    epochs=args.epochs,
    balance=not args.even,
    num_workers=2,
    worker_init_fn=lambda _: say("loader", os.getpid(), "of", os.getppid()),
)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
state = hvd.elastic.TorchState(model, optimizer, batches=batches, schedule=schedule, killer=killer, losses=[])
first_step = None


def is_to_lose_workers(step):
    """At the last size, all workers are to be lost that were there before the one before."""
    wanted = sizes.get(step.number, hvd.size())
    is_last = len(sizes) > 1 and step.number == max(sizes)
    return wanted < hvd.size() or (is_last and first_step < sorted(sizes)[-2])


def wait(step, poll):
    """Only a new membership ends this."""
    say("waiting at step", step.number, "on", hvd.size())
    while True:
        poll()
        time.sleep(0.05)


@hvd.elastic.run
def train(state):
    global first_step
    for step in batches:
        first_step = step.number if first_step is None else first_step
        killer.step = step.number
        if sizes.get(step.number, 0) > hvd.size() and not is_to_lose_workers(step):
            wait(step, state.check_host_updates)
        optimizer.zero_grad()
        for inputs, targets in step:
            killer.at("micro-batch")
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            step.record(loss=loss)
        if is_to_lose_workers(step):
            wait(step, hvd.barrier)
        killer.at("accumulated")
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        schedule.step()
        killer.at("stepped")
        state.losses.append(step.mean("loss"))
        say("step", step.number, "of", hvd.size())
        if batches.steps_done % STEPS_PER_COMMIT == 0:
            state.commit()


train(state)
weights = nn.utils.parameters_to_vector(model.parameters()).detach()
result = {"digest": hashlib.sha256(weights.numpy().tobytes()).hexdigest(), "losses": state.losses}
if hvd.rank() == 0:
    say("result", json.dumps(result | {"weights": weights[:1000].tolist()}))
