"""Trains a Lightning model on Fashion-MNIST (Zalando Research, MIT licence). It runs under torchrun too."""

import argparse
import os
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST

Batch = tuple[torch.Tensor, torch.Tensor]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"), help="downloaded here if missing")
parser.add_argument("--output", type=Path, default=Path("output"))
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers((images / 255 - 0.29) / 0.35)
        return scores

    def prepare_data(self) -> None:
        FashionMNIST(args.data, download=True)

    def loader(self, is_training: bool) -> DataLoader[tuple[torch.Tensor, ...]]:
        data = FashionMNIST(args.data, train=is_training)
        return DataLoader(TensorDataset(data.data, data.targets), batch_size=32, shuffle=is_training)

    def train_dataloader(self) -> object:
        return self.loader(is_training=True)

    def val_dataloader(self) -> object:
        return self.loader(is_training=False)

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    max_epochs=args.epochs,
    default_root_dir=args.output,
    enable_progress_bar=False,
)
trainer.fit(Classifier())
if trainer.is_global_zero:
    print(f"test accuracy {trainer.callback_metrics['accuracy']:.2%}")
