"""A convolutional net on Fashion-MNIST (Zalando Research, MIT licence), as an ordinary Horovod script."""

import argparse
import hashlib
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision.datasets import FashionMNIST


def load(folder: Path, train: bool) -> TensorDataset:
    data = FashionMNIST(folder, train=train, download=True)
    return TensorDataset(data.data.unsqueeze(1), data.targets)


def normalize(images: torch.Tensor) -> torch.Tensor:
    return (images / 255 - 0.29) / 0.35


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    images, labels = (tensor[hvd.rank() :: hvd.size()] for tensor in data.tensors)
    guesses = torch.cat([model(normalize(batch)).argmax(1) for batch in images.split(500)])
    return hvd.allreduce((guesses == labels).sum(), name="correct", op=hvd.Sum).item() / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="downloaded here if missing")
    parser.add_argument("--model", type=Path, default=Path("fashion-mnist.pt"), help="where to save it")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    args = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    if hvd.local_rank() == 0:
        load(args.data, train=True)
    hvd.barrier()
    train_data, test_data = load(args.data, train=True), load(args.data, train=False)
    sampler: DistributedSampler[int] = DistributedSampler(train_data, hvd.size(), hvd.rank())
    loader = DataLoader(train_data, args.batch_size, sampler=sampler)

    model = build_model()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model.named_parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=args.epochs * len(loader))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(1, args.epochs + 1):
        sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(normalize(images)), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if step % 100 == 0 and hvd.rank() == 0:
                print(f"epoch {epoch}, step {step} of {len(loader)}: loss {loss.item():.3f}")
        score = accuracy(model, test_data)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: test accuracy {score:.2%}")

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"rank {hvd.rank()} of {hvd.size()}: weights {hashlib.sha256(weights).hexdigest()[:16]}")
    if hvd.rank() == 0:
        torch.save(model.state_dict(), args.model)
        print(f"saved {args.model}")


if __name__ == "__main__":
    main()
