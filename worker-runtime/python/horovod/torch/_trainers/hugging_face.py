"""The adapter for Hugging Face's Trainer. A snapshot is taken when a step's micro-batches have been read."""

import contextlib
import copy
import hashlib
import inspect
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from horovod.common._basics import rank, size
from horovod.torch._trainers import batches
from horovod.torch._trainers.run import Run, protecting, version_obstacle
from torch.utils.data import BatchSampler, DistributedSampler
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

TESTED_VERSIONS = ["5.27"]
# A subclass that replaces one of these has a loop of its own.
_LOOP = "_inner_training_loop", "_init_training_state", "_run_epoch", "_finalize_training"
# The fields of the trainer's state that follow from the script or the rank, and not from training.
_SETTINGS = {
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size"),
    *("is_local_process_zero", "is_world_process_zero", "stateful_callbacks"),
}
_TOTALS = (
    *("_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)
# The trainer seeks within an epoch only if it has the name of a checkpoint.
_SNAPSHOT = "Roundel's snapshot"


def train(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `Trainer.train`."""
    call = inspect.signature(stock).bind(trainer, *args, **kwargs)
    with protecting("transformers", trainer.args.world_size, _obstacle(trainer, call.arguments)) as run:
        if run is not None:
            if run.is_later_than(_step_of(call.arguments.get("resume_from_checkpoint"), trainer)):
                call.arguments["resume_from_checkpoint"] = None
            _Adapter(trainer, run)
        return stock(*call.args, **call.kwargs)


def _obstacle(trainer: Any, arguments: dict[str, Any]) -> str | None:
    if obstacle := version_obstacle("transformers", transformers.__version__, TESTED_VERSIONS):
        return obstacle
    kind = trainer.accelerator.distributed_type.value
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or trainer.is_distributed_loading_by_transformers:
        return f"it uses {kind} or shards its model, and Roundel protects only DDP."
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        return "it uses tensor, context or sequence parallelism."
    for name in _LOOP:
        if getattr(getattr(trainer, name), "__func__", None) is not getattr(transformers.Trainer, name):
            return f"{type(trainer).__name__} replaces Trainer.{name}."
    if arguments.get("trial") is not None:
        return "it is a trial of a search for hyperparameters."
    options = "auto_find_batch_size", "ignore_data_skip", "enable_jit_checkpoint"
    return next((f"it has {name}=True." for name in options if getattr(trainer.args, name)), None)


def _step_of(checkpoint: str | bool | None, trainer: Any) -> int:
    """The trainer writes its state last, so a checkpoint that a kill has cut short has none."""
    with contextlib.suppress(OSError, ValueError):
        folder = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
        if folder:
            return int(json.loads(Path(folder, "trainer_state.json").read_text())["global_step"])
    return 0


class _Drawn(list[Any]):
    """The batches of one epoch, in the guise of their sampler."""

    def __init__(self, sampler: BatchSampler, epoch: int) -> None:
        super().__init__(batches.batches_of(sampler, epoch))
        self.batch_size, self.drop_last = sampler.batch_size, sampler.drop_last

    def __iter__(self) -> Any:
        # Accelerate pads the last ones in place.
        return map(list, super().__iter__())


class _Adapter:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._plan: batches.BatchPlan | None = None
        # The epoch, and how many of its steps are done.
        self._epoch = self._steps_in_epoch = 0
        self._awaits_generators = False
        wrappers: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._plan_batches,
            "_init_training_state": self._seek,
            "_prepare_for_training": self._load_early,
            "get_resumed_dataloader": self._skip_batches,
            "_load_rng_state": self._load_generators,
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._begin_step,
            "_save_checkpoint": self._save_checkpoint,
            "_finalize_training": self._finish,
        }
        for name, wrapper in wrappers.items():
            run.overrides.wrap(trainer, name, wrapper)
        if run.snapshot is not None:
            self._override_argument("eval_on_start", False)

    def _override_argument(self, name: str, value: object) -> None:
        self._run.overrides.set(self._trainer.args, name, value)

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._trainer.model
        return model

    def wrapped_model(self) -> object:
        return self._trainer.model_wrapped

    def _has_adapters(self) -> bool:
        """As in the trainer's own checkpoints, PEFT's frozen weights are then left to the script."""
        return hasattr(self.model(), "peft_config")

    def _weights(self) -> dict[str, torch.Tensor]:
        if not self._has_adapters():
            return self.model().state_dict()
        return {name: each for name, each in self.model().named_parameters() if each.requires_grad}

    def _frozen_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for each in self.model().parameters() if self._has_adapters() else ():
            if not each.requires_grad and not each.is_meta:
                digest.update(repr(each.data.flatten()[:16].tolist()).encode())
        return digest.hexdigest()

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState):
                name = type(each).__name__
                found[f"{name} {sum(type(other).__name__ == name for other in found.values())}"] = each
        return found

    def shared_values(self) -> dict[str, Any]:
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        values = {
            "optimizer": trainer.optimizer.state_dict(),
            "schedule": trainer.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "state": {name: each for name, each in vars(trainer.state).items() if name not in _SETTINGS},
            "max_steps": trainer.state.max_steps,
            "control": dict(vars(trainer.control)),
            "callbacks": {
                name: each.state().get("attributes", {}) for name, each in self._stateful_callbacks().items()
            },
            "totals": {name: getattr(trainer, name) for name in _TOTALS},
            "position": [self._epoch, self._steps_in_epoch],
        }
        return {"model": self._weights(), "trainer": values}

    def own_values(self) -> dict[str, Any]:
        return {"loss": self._trainer._tr_loss, "flos": self._trainer.current_flos}

    def _load(self, snapshot: dict[str, Any]) -> None:
        trainer, values = self._trainer, copy.deepcopy(snapshot["trainer"])
        self.model().load_state_dict(snapshot["model"], strict=not self._has_adapters())
        trainer.optimizer.load_state_dict(values["optimizer"])
        trainer.lr_scheduler.load_state_dict(values["schedule"])
        if values["scaler"] is not None:
            trainer.accelerator.scaler.load_state_dict(values["scaler"])
        vars(trainer.state).update(values["state"])
        for name, callback in self._stateful_callbacks().items():
            vars(callback).update(values["callbacks"].get(name, {}))
        vars(trainer).update(values["totals"])

    def _load_early(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """So no callback sees the state of step 0."""
        prepared = stock(*args, **kwargs)
        if self._run.is_active:
            complaint = "The frozen weights have changed, as when they are drawn with no seed."
            self._run.require_same("frozen", self._frozen_fingerprint(), complaint)
        if self._run.snapshot is not None:
            self._load(self._run.snapshot)
        return prepared

    def _load_again(self) -> None:
        """The callbacks for the start of training and of the epoch have run twice, which this undoes."""
        if self._run.snapshot is None:
            return
        trainer = self._trainer
        self._load(self._run.snapshot)
        shares = [self._run.restore_own_values(self)]
        if (count := self._run.snapshot_size) != size():
            shares = [*map(self._run.own_values_of, range(count))]
        trainer._tr_loss.copy_(sum(each["loss"] for each in shares) / len(shares))
        trainer.current_flos = sum(each["flos"] for each in shares) / (size() if len(shares) > 1 else 1)

    def _plan_batches(self, stock: Callable[[], Any]) -> Any:
        loader, run = stock(), self._run
        if self._plan is not None or not run.is_active:
            return loader
        base = loader.base_dataloader if type(loader) is DataLoaderShard else loader
        streams_data = isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
        if obstacle := batches.loader_obstacle(
            getattr(loader, "base_dataloader", base) if streams_data else base
        ):
            run.give_up(obstacle)
            return loader
        trained = [each for each in self.model().parameters() if each.requires_grad]
        run.check_memory([each for each in self._weights().values() if torch.is_tensor(each)], trained)
        if run.is_active:
            self._install_plan(base)
        return loader

    def _install_plan(self, loader: Any) -> None:
        run, nominal = self._run, self._run.nominal_size
        accumulation = self._trainer.args.gradient_accumulation_steps
        if (whole := self._unsharded(loader.batch_sampler)) is None:
            streams, length, sizes = batches.own_stream(loader.batch_sampler), len(loader), [nominal]
        else:

            def streams(epoch: int, ranks: Iterable[int]) -> dict[int, list[Any]]:
                drawn = _Drawn(whole, epoch)
                if nominal == 1:
                    return {0: list(drawn)}
                return {each: list(BatchSamplerShard(drawn, nominal, each)) for each in ranks}

            length = len(BatchSamplerShard(whole, nominal, 0))
            sizes = batches.usable_sizes(nominal, accumulation, length)
        run.require_size(sizes)
        complaint = "The training data, the batch size or the accumulation have changed."
        run.require_same("data", [length, accumulation, *batches.fingerprint(loader.dataset)], complaint)
        self._plan = batches.BatchPlan(
            loader.batch_sampler,
            streams,
            length,
            nominal_size=nominal,
            rank=rank(),
            size=size(),
            seed=run.seed,
            current_epoch=lambda: self._epoch,
        )
        run.overrides.set(loader, "batch_sampler", self._plan)
        self._override_argument("gradient_accumulation_steps", accumulation * nominal // size())

    def _unsharded(self, sampler: Any) -> BatchSampler | None:
        """The sampler of all ranks' batches, if Accelerate deals those out in turn."""
        accelerator = self._trainer.accelerator
        whole = sampler.batch_sampler if type(sampler) is BatchSamplerShard else sampler
        is_dealt = getattr(sampler, "num_processes", 1) == size()
        is_plain = type(whole) is BatchSampler and not isinstance(whole.sampler, DistributedSampler)
        return (
            whole
            if is_dealt and is_plain and accelerator.even_batches and not accelerator.split_batches
            else None
        )

    def _seek(self, stock: Callable[..., Any], max_steps: int, steps: int, epochs: int, *args: Any) -> Any:
        position = stock(max_steps, steps, epochs, *args)
        if (snapshot := self._run.snapshot) is None:
            return position
        values = snapshot["trainer"]
        self._epoch, self._steps_in_epoch = values["position"]
        has_stopped = values["control"]["should_training_stop"] and values["max_steps"] == max_steps
        if has_stopped or values["state"]["global_step"] >= max_steps:
            return epochs, 0
        if self._steps_in_epoch >= steps:
            self._epoch, self._steps_in_epoch = self._epoch + 1, 0
        return self._epoch, self._steps_in_epoch * self._trainer.args.gradient_accumulation_steps

    def _skip_batches(self, stock: Callable[..., Any], loader: Any, count: int) -> Any:
        if self._plan is None:
            return stock(loader, count)
        self._plan.seek(self._epoch, count)
        self._steps_in_epoch = count // self._trainer.args.gradient_accumulation_steps
        return loader

    def _load_generators(self, stock: Callable[..., None], checkpoint: str | None) -> None:
        if checkpoint != _SNAPSHOT:
            stock(checkpoint)

    def _run_epoch(self, stock: Callable[..., None], **arguments: Any) -> None:
        self._epoch, self._steps_in_epoch = arguments["epoch"], 0
        if self._run.snapshot is not None:
            arguments["resume_from_checkpoint"] = _SNAPSHOT
        # The trainer sets the generators of its own checkpoint only after it has read the first step.
        self._awaits_generators = (
            arguments["resume_from_checkpoint"] not in (None, _SNAPSHOT)
            and arguments["epoch"] == arguments["epochs_trained"]
            and arguments["steps_trained_in_current_epoch"] > 0
        )
        stock(**arguments)

    def _begin_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        samples = stock(*args, **kwargs)
        self._load_again()
        if not self._awaits_generators:
            self._run.between_steps(self, self._trainer.state.global_step)
        self._awaits_generators = False
        self._steps_in_epoch += 1
        return samples

    def _save_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        self._run.snapshot_soon()

    def _finish(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._run.snapshot is not None:
            vars(self._trainer.control).update(self._run.snapshot["trainer"]["control"])
        self._load_again()
        self._run.finish(self, self._trainer.state.global_step)
        return stock(*args, **kwargs)
