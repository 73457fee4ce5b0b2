"""A DDP loop on Fashion-MNIST (Zalando Research, MIT licence), for nodes that come and go."""

import argparse
import fcntl
import hashlib
import os
from pathlib import Path

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler
from torchvision.datasets import FashionMNIST

BATCH_SIZE = 64
STEPS_PER_COMMIT = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"), help="downloaded here if missing")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

dist.init_process_group("roundel")
torch.set_num_threads(1)

# A new worker runs this part alone, so a lock and not a barrier guards the download.
args.data.mkdir(parents=True, exist_ok=True)
lock = os.open(args.data, os.O_RDONLY)
fcntl.flock(lock, fcntl.LOCK_EX)
train_data, test_data = (FashionMNIST(args.data, train=train, download=True) for train in (True, False))
os.close(lock)

model = DistributedDataParallel(
    nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
)
optimizer = torch.optim.AdamW(model.parameters())
sampler = hvd.elastic.ElasticSampler(train_data)


def predict(images: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = model((images / 255 - 0.29) / 0.35)
    return scores


@torch.no_grad()
def test_accuracy() -> float:
    share = slice(dist.get_rank(), None, dist.get_world_size())
    correct = (predict(test_data.data[share]).argmax(1) == test_data.targets[share]).sum()
    dist.all_reduce(correct)
    return float(correct) / len(test_data)


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while sampler.epoch < args.epochs:
        for index, batch in enumerate(BatchSampler(sampler, BATCH_SIZE, drop_last=False)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(predict(train_data.data[batch]), train_data.targets[batch]).backward()
            optimizer.step()
            sampler.record_batch(index, len(batch))
            if index % STEPS_PER_COMMIT == 0:
                state.commit()
        accuracy = test_accuracy()
        sampler.set_epoch(sampler.epoch + 1)
        if dist.get_rank() == 0:
            print(f"epoch {sampler.epoch}, size {dist.get_world_size()}: test accuracy {accuracy:.2%}")


train(hvd.elastic.TorchState(model, optimizer, sampler=sampler))
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: weights {digest.hexdigest()[:16]}")
dist.destroy_process_group()
