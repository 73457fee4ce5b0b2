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
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter
from torchvision.datasets import FashionMNIST

STEPS_PER_COMMIT = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"), help="downloaded here if missing")
parser.add_argument("--logs", type=Path, default=Path("logs"), help="for TensorBoard, and the final model")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--float64", action="store_true", help="slower, and runs differ by far less rounding")
args = parser.parse_args()

hvd.init()
torch.set_num_threads(1)
torch.manual_seed(0)
torch.set_default_dtype(torch.float64 if args.float64 else torch.float32)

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
samples = TensorDataset(train_data.data, train_data.targets)
# Each step has the same samples at any number of ranks, so the learning rate need not follow a resize.
batches = hvd.elastic.GlobalBatches(
    samples, optimizer, batch_size=256, micro_batch_size=32, epochs=args.epochs
)


def predict(images: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = model((images.unsqueeze(1) / 255 - 0.29) / 0.35)
    return scores


def learning_rate(step: int) -> float:
    """A warm-up of half an epoch, and a cosine."""
    warm_up = min(0.02 + 2 * step / batches.steps_per_epoch, 1)
    return 4e-3 * warm_up * (1 + math.cos(math.pi * step / len(batches))) / 2


@torch.no_grad()
def test_accuracy() -> float:
    share = slice(hvd.rank(), None, hvd.size())
    guesses = torch.cat([predict(images).argmax(1) for images in test_data.data[share].split(500)])
    correct = hvd.allreduce((guesses == test_data.targets[share]).sum(), name="correct", op=hvd.Sum)
    return correct.item() / len(test_data)


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    # Rank 0 can be another process each time. purge_step hides what was logged before a rollback.
    logging = (
        SummaryWriter(args.logs, purge_step=batches.steps_done + 1, flush_secs=5)
        if hvd.rank() == 0
        else nullcontext()
    )
    with logging as writer:
        for step in batches:
            optimizer.param_groups[0]["lr"] = rate = learning_rate(step.number)
            optimizer.zero_grad()
            for images, labels in step:
                loss = nn.functional.cross_entropy(predict(images), labels)
                loss.backward()
                step.record(loss=loss)
            optimizer.step()
            done, mean_loss = step.number + 1, step.mean("loss")
            if step.ends_epoch:
                accuracy = test_accuracy()
                if writer:
                    writer.add_scalar("test accuracy", accuracy, done)
                    print(f"epoch {step.epoch + 1}: test accuracy {accuracy:.2%}")
            if writer and done % 100 == 0:
                print(f"epoch {step.epoch + 1}, step {done}, size {hvd.size()}: loss {mean_loss:.3f}")
            if done % STEPS_PER_COMMIT == 0:
                if writer:
                    for name, value in {
                        "loss": mean_loss,
                        "learning rate": rate,
                        "ranks": hvd.size(),
                    }.items():
                        writer.add_scalar(name, value, done)
                state.commit()


train(hvd.elastic.TorchState(model, optimizer, batches=batches))
if hvd.rank() == 0:
    torch.save(model.state_dict(), args.logs / "model.pt")
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
print(f"rank {hvd.rank()} of {hvd.size()}: weights {digest.hexdigest()[:16]}")
