"""A script for Hugging Face's Trainer or for Lightning that knows nothing of Roundel.

It has dropout, batch norm, shuffling, accumulation, a schedule that follows the validation loss or the
step, and checkpoints and logs of its own. It prints each step, and at last its result.
"""

import argparse
import hashlib
import json
import os
import sys
import time
from pathlib import Path

if "torch" in sys.modules:
    print("the start is warm")

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library", choices=["transformers", "lightning"])
parser.add_argument("--folder", type=Path, default=Path("output"))
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--samples", type=int, default=139)
parser.add_argument(
    "--pause", type=float, default=0, help="at each step, until the folder has a file `hurry`"
)
parser.add_argument("--exact", action="store_true", help="float64, with nothing that depends on the size")
parser.add_argument("--augment", action="store_true", help="draws random numbers as it reads")
parser.add_argument("--options", type=json.loads, default={}, help="for the trainer")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--resume", action="store_true", help="from its own last checkpoint, if it has one")
parser.add_argument("--backend")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--save-steps", type=int, default=10)
args = parser.parse_args()
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, ACCUMULATION, WIDTH = args.batch, 2, args.width
seen = []


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, is_augmented=False):
        self.features = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
        self.is_augmented = is_augmented

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        features = self.features[index]
        noise = 0.1 * torch.randn(8) if self.is_augmented else 0
        return {"index": index, "features": features + noise, "labels": features[:2].sin()}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        noisy = [] if args.exact else [nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)]
        self.layers = nn.Sequential(
            nn.Linear(8, WIDTH), *noisy, nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        )

    def forward(self, index, features, labels):
        if self.training:
            seen.extend(index.tolist())
        return {"loss": nn.functional.mse_loss(self.layers(features), labels)}


def end_step(step):
    say(f"step {step} of {SIZE} pid {os.getpid()} rank {RANK} at {time.monotonic()} samples {seen}")
    seen.clear()
    if not (args.folder / "hurry").exists():
        time.sleep(args.pause)


def with_transformers(network):
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            end_step(state.global_step)

    settings = {
        "output_dir": str(args.folder),
        "use_cpu": True,
        "ddp_find_unused_parameters": False,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "num_train_epochs": args.epochs,
        "learning_rate": 0.01,
        "warmup_steps": 3,
        "logging_steps": 4,
        "eval_strategy": "epoch",
        "save_steps": args.save_steps,
        "save_total_limit": 2,
        "dataloader_num_workers": args.workers,
        "disable_tqdm": True,
    }
    trainer = transformers.Trainer(
        network,
        transformers.TrainingArguments(**settings | args.options),
        train_dataset=Samples(args.samples, args.augment),
        eval_dataset=Samples(24),
        callbacks=[Steps(), transformers.EarlyStoppingCallback(1000)][
            : 1 + ("metric_for_best_model" in args.options)
        ],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(get_last_checkpoint(args.folder) if args.resume else None)
    kept = "step", "loss", "eval_loss", "learning_rate", "train_loss"
    return [{name: row[name] for name in kept if name in row} for row in trainer.state.log_history]


def with_lightning(network):
    import lightning
    import torchmetrics

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.mean_loss = network, torchmetrics.MeanMetric()

        def training_step(self, batch):
            loss = self.network(**batch)["loss"]
            self.mean_loss(loss)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=BATCH)
            self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            end_step(self.global_step + 1)

        def validation_step(self, batch):
            self.log("val_loss", self.network(**batch)["loss"], sync_dist=True, batch_size=BATCH)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            steps = self.trainer.estimated_stepping_batches
            by_step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            by_loss = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.8, patience=0, threshold=0.3
            )
            return [optimizer], [
                {"scheduler": by_step, "interval": "step"},
                {"scheduler": by_loss, "monitor": "val_loss"},
            ]

    lightning.seed_everything(0, verbose=False)
    settings = {
        "default_root_dir": args.folder,
        "strategy": "ddp",
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "precision": "64-true" if args.exact else "32-true",
        "max_epochs": args.epochs,
        "accumulate_grad_batches": ACCUMULATION,
        "gradient_clip_val": 0.5,
        "logger": lightning.pytorch.loggers.CSVLogger(args.folder),
        "log_every_n_steps": 2,
        "callbacks": [
            lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=args.save_steps, save_last=True)
        ],
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(**settings | args.options)
    loading = {"batch_size": BATCH, "num_workers": args.workers, "persistent_workers": args.workers > 0}
    loaders = (
        torch.utils.data.DataLoader(Samples(args.samples, args.augment), shuffle=True, **loading),
        torch.utils.data.DataLoader(Samples(24), **loading),
    )
    own = sorted(args.folder.glob("lightning_logs/*/checkpoints/last.ckpt")) if args.resume else []
    trainer.fit(Model(), *loaders, ckpt_path=own[-1] if own else None)
    return Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines() if RANK == 0 else None


if args.backend == "roundel":
    import horovod.torch  # noqa: F401
if args.backend:
    torch.distributed.init_process_group(args.backend)
torch.set_num_threads(1)
torch.set_default_dtype(torch.float64 if args.exact else torch.float32)
torch.manual_seed(0)
args.folder.mkdir(exist_ok=True)
network = Network()
logs = (with_transformers if args.library == "transformers" else with_lightning)(network)
if RANK == 0:
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in network.state_dict().values()))
    weights = nn.utils.parameters_to_vector(network.parameters()).tolist()
    saved = sorted(
        str(each.relative_to(args.folder)) for each in args.folder.rglob("*") if each.name != "hurry"
    )
    result = {"digest": digest.hexdigest(), "weights": weights, "logs": logs, "files": saved}
    (args.folder / "result.json").write_text(json.dumps(result))
