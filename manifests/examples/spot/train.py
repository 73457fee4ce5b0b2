"""Elastic training on Fashion-MNIST (Zalando Research, MIT licence), for nodes that come and go."""

import argparse
import fcntl
import hashlib
import math
import os
from contextlib import nullcontext
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import BatchSampler
from torch.utils.tensorboard import SummaryWriter
from torchvision.datasets import FashionMNIST

BATCH_SIZE = 64
STEPS_PER_COMMIT = 10
WARM_UP_EPOCHS = 0.5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"), help="downloaded here if missing")
parser.add_argument("--logs", type=Path, default=Path("logs"), help="for TensorBoard")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

hvd.init()
torch.set_num_threads(1)

# No collective may come before elastic.run, since a new worker runs this part alone. So no barrier.
args.data.mkdir(parents=True, exist_ok=True)
lock = os.open(args.data, os.O_RDONLY)
fcntl.flock(lock, fcntl.LOCK_EX)
train_data, test_data = (FashionMNIST(args.data, train=train, download=True) for train in (True, False))
os.close(lock)

model = nn.Sequential(
    *(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
    ),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
)
optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model.named_parameters())
sampler = hvd.elastic.ElasticSampler(train_data)
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, step=0)


def predict(images: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = model((images.unsqueeze(1) / 255 - 0.29) / 0.35)
    return scores


def learning_rate() -> float:
    """A warm-up and a cosine, by the samples seen. So it follows any rollback, resume or resize."""
    epochs = sampler.epoch + sampler.processed_num / len(train_data)
    warm_up = min(0.02 + epochs / WARM_UP_EPOCHS, 1)
    return 2e-3 * math.sqrt(hvd.size()) * warm_up * (1 + math.cos(math.pi * epochs / args.epochs)) / 2


@torch.no_grad()
def test_accuracy() -> float:
    share = slice(hvd.rank(), None, hvd.size())
    guesses = torch.cat([predict(images).argmax(1) for images in test_data.data[share].split(500)])
    correct = hvd.allreduce((guesses == test_data.targets[share]).sum(), name="correct", op=hvd.Sum)
    return correct.item() / len(test_data)


def train_epoch(writer: SummaryWriter | None) -> None:
    for index, batch in enumerate(BatchSampler(sampler, BATCH_SIZE, drop_last=False)):
        optimizer.param_groups[0]["lr"] = rate = learning_rate()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(predict(train_data.data[batch]), train_data.targets[batch])
        loss.backward()
        optimizer.step()
        sampler.record_batch(index, len(batch))
        state.step += 1
        if state.step % STEPS_PER_COMMIT == 0:
            if writer:
                for name, value in {"loss": loss.item(), "learning rate": rate, "ranks": hvd.size()}.items():
                    writer.add_scalar(name, value, state.step)
            if writer and state.step % 100 == 0:
                print(f"epoch {sampler.epoch + 1}, step {state.step}, size {hvd.size()}: loss {loss:.3f}")
            state.commit()


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    # Rank 0 can be another process each time. purge_step hides what was logged before a rollback.
    logging = (
        SummaryWriter(args.logs, purge_step=state.step + 1, flush_secs=5)
        if hvd.rank() == 0
        else nullcontext()
    )
    with logging as writer:
        while sampler.epoch < args.epochs:
            train_epoch(writer)
            accuracy = test_accuracy()
            sampler.set_epoch(sampler.epoch + 1)
            if writer:
                writer.add_scalar("test accuracy", accuracy, state.step)
                print(f"epoch {sampler.epoch}: test accuracy {accuracy:.2%}")


train(state)
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
print(f"rank {hvd.rank()} of {hvd.size()}: weights {digest.hexdigest()[:16]}")
