"""The adapter for Lightning. A snapshot is taken before a step's first batch is read.

Lightning's own resuming guesses where in its loops a checkpoint was saved. A snapshot is always of the same
point, so the loops start as if the epoch were new, and are set to that point when they reach it.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from horovod.common._basics import rank, size
from horovod.torch._trainers import batches, lightning_data, lightning_logs
from horovod.torch._trainers.overrides import Overrides
from horovod.torch._trainers.run import Run, protecting, version_obstacle
from horovod.torch._trainers.state import RUN

TESTED_VERSIONS = ["2.6"]
_BATCH_PROGRESS = "epoch_loop.batch_progress"
_TUNERS = "LearningRateFinder", "BatchSizeFinder"
_METRICS = "_callback_metrics", "_logged_metrics", "_progress_bar_metrics"


def _package(trainer: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`."""
    return sys.modules[type(trainer.fit_loop).__module__.rpartition(".loops")[0]]


def initialize(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the place of `Trainer.__init__`. The job has as many nodes as it has workers just now."""
    stock(trainer, *args, **kwargs)
    strategy = trainer.strategy
    is_started_by_job = (
        hasattr(strategy, "num_nodes") and getattr(strategy, "_start_method", "popen") == "popen"
    )
    if is_started_by_job and strategy.num_processes == int(os.environ["LOCAL_WORLD_SIZE"]):
        strategy.num_nodes = int(os.environ["GROUP_WORLD_SIZE"])
        strategy._configure_launcher()


def fit(stock: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `Trainer.fit`."""
    if trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
        # These calls, such as a tuner's, are not the training that the script is about.
        return stock(trainer, model, *args, **kwargs)
    with protecting("Lightning", trainer.world_size, _obstacle(trainer, model)) as run:
        if run is not None:
            _Adapter(trainer, run)
        return stock(trainer, model, *args, **kwargs)


def _obstacle(trainer: Any, model: Any) -> str | None:
    package, strategy = _package(trainer), trainer.strategy
    if obstacle := version_obstacle("Lightning", package.__version__, TESTED_VERSIONS):
        return obstacle
    if type(strategy) not in (package.strategies.DDPStrategy, package.strategies.SingleDeviceStrategy):
        return f"it uses {type(strategy).__name__}, and Roundel protects only DDP."
    if getattr(strategy, "_start_method", "popen") != "popen" or getattr(strategy, "_ddp_comm_state", None):
        return "its DDP starts processes of its own, or has a communication hook with a state."
    if not model.automatic_optimization:
        return "it has automatic_optimization=False, so Roundel cannot tell when no gradient is pending."
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        return "its training_step reads the batches itself."
    if tuner := next(
        (type(each).__name__ for each in trainer.callbacks if type(each).__name__ in _TUNERS), None
    ):
        return f"it has a {tuner}."
    options = "reload_dataloaders_every_n_epochs", "overfit_batches"
    return next((f"it has {name}." for name in options if getattr(trainer, name)), None)


class _Adapter:
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run, self._loop = trainer, run, trainer.fit_loop
        self._plan: batches.BatchPlan | None = None
        # The snapshot as Lightning's checkpoint, until training goes on.
        self._checkpoint: dict[str, Any] | None = None
        self._is_in_position = False
        # What had been logged in the epoch, until the script logs that name again.
        self._epoch_results: dict[str, dict[str, torch.Tensor]] = {}
        wrappers: list[tuple[object, str, Callable[..., Any]]] = [
            (trainer, "save_checkpoint", self._save_checkpoint),
            (trainer._checkpoint_connector, "resume_start", self._choose_checkpoint),
            (self._loop, "setup_data", self._set_up_data),
            (self._loop, "state_dict", self._nominal_progress),
            (self._loop, "run", self._run_loop),
            (self._loop, "on_run_end", self._finish),
            (self._loop.epoch_loop, "advance", self._advance),
            (self._loop.epoch_loop._results, "update_metrics", self._log),
        ]
        for owner, name, wrapper in wrappers:
            run.overrides.wrap(owner, name, wrapper)
        if run.snapshot is not None:
            first = run.own_values_of(0)
            step = run.snapshot["trainer"]["loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
            lightning_logs.reopen(trainer.loggers, first["loggers"], step, rank() == 0)

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._trainer.lightning_module
        return model

    def wrapped_model(self) -> object:
        return self._trainer.strategy.model

    def shared_values(self) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        values = {
            "loop": checkpoint.pop("loops")["fit_loop"],
            "should_stop": trainer.should_stop,
            "last_saves": [
                getattr(each, "_last_global_step_saved", 0) for each in trainer.checkpoint_callbacks
            ],
        }
        return {"model": checkpoint.pop("state_dict"), "trainer": values | {"checkpoint": checkpoint}}

    def own_values(self) -> dict[str, Any]:
        results = {
            key: {name: getattr(result, name) for name in result._defaults}
            for key, result in self._loop.epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "metrics": {name: getattr(self._trainer._logger_connector, name) for name in _METRICS},
            "results": self._epoch_results | results,
            "loggers": lightning_logs.flush(self._trainer.loggers) if rank() == 0 else [],
        }

    def _save_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        self._run.snapshot_soon()

    def _choose_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Lightning then restores the snapshot as it would a checkpoint, but for its loops."""
        stock(*args, **kwargs)
        connector = self._trainer._checkpoint_connector
        if self._run.is_later_than(connector._loaded_checkpoint.get("global_step", 0)):
            snapshot = self._run.snapshot
            assert snapshot is not None
            self._checkpoint = copy.deepcopy(snapshot["trainer"]["checkpoint"]) | {
                "state_dict": snapshot["model"]
            }
            connector._loaded_checkpoint = self._checkpoint

    def _set_up_data(self, stock: Callable[[], None]) -> None:
        if self._plan is not None or not self._run.is_active:
            return stock()
        with Overrides() as once:
            once.wrap(self._loop._data_source, "dataloader", self._check_loader)
            once.wrap(self._trainer.strategy, "process_dataloader", self._plan_batches)
            return stock()

    def _check_loader(self, stock: Callable[[], Any]) -> Any:
        loader = stock()
        if obstacle := batches.loader_obstacle(loader):
            self._run.give_up(obstacle)
        else:
            weights = list(self.model().parameters())
            self._run.check_memory(weights, [each for each in weights if each.requires_grad])
        return loader

    def _plan_batches(self, stock: Callable[[Any], Any], loader: Any) -> Any:
        if self._run.is_active:
            self._plan = lightning_data.install_plan(self._trainer, loader, self._run)
        return stock(loader)

    def _nominal_progress(self, stock: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        """The script's own checkpoints count batches as the nominal size would, so they open anywhere."""
        progress = stock()
        if self._plan is not None:
            own = progress[_BATCH_PROGRESS]
            progress[_BATCH_PROGRESS] = lightning_data.rescale(own, size(), self._run.nominal_size)
        return progress

    def _set_progress(self, saved: dict[str, Any]) -> None:
        """Unlike `load_state_dict`, it does not tell the loops that they are restarting."""
        saved = copy.deepcopy(saved)
        saved[_BATCH_PROGRESS] = lightning_data.rescale(
            saved[_BATCH_PROGRESS], self._run.nominal_size, size()
        )

        def load(loop: Any, prefix: str) -> None:
            loop._load_from_state_dict(saved, prefix)
            for name, inner in vars(loop).items():
                if hasattr(inner, "_load_from_state_dict") and not isinstance(inner, torch.nn.Module):
                    load(inner, f"{prefix}{name}.")

        load(self._loop, "")

    def _run_loop(self, stock: Callable[[], None]) -> None:
        """A lost peer must end this rank before Lightning's handlers of exceptions call a collective."""
        trainer, loop, run = self._trainer, self._loop, self._run
        with run.failing_quickly():
            loop.setup_data()
            if run.is_active and any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
                run.give_up("its optimizer is sharded.")
            if run.snapshot is None:
                if self._plan is not None:
                    progress = loop.epoch_loop.batch_progress
                    progress.load_state_dict(
                        lightning_data.rescale(progress.state_dict(), run.nominal_size, size())
                    )
                return stock()
            self._set_progress(run.snapshot["trainer"]["loop"])
            trainer.should_stop = run.snapshot["trainer"]["should_stop"]
            for counts in loop.epoch_progress.total, loop.epoch_progress.current:
                counts.ready = counts.started = counts.completed = counts.processed
            if not loop.skip:
                return stock()
            # A fault has come after the last step, perhaps before these hooks had done their work.
            loop.on_run_start()
            loop.on_run_end()

    def _load_again(self) -> None:
        """The hooks for the start of training and of the epoch have run twice, which this undoes."""
        trainer, snapshot, checkpoint = self._trainer, self._run.snapshot, self._checkpoint
        if snapshot is None or checkpoint is None:
            return
        connector, self._checkpoint = trainer._checkpoint_connector, None
        with Overrides() as loaded:
            loaded.set(connector, "_loaded_checkpoint", checkpoint)
            trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
            connector.restore_optimizers_and_schedulers()
        for callback, step in zip(
            trainer.checkpoint_callbacks, snapshot["trainer"]["last_saves"], strict=False
        ):
            callback._last_global_step_saved = step
        own = self._run.restore_own_values(self)
        device = trainer.strategy.root_device
        for name, metrics in own["metrics"].items():
            moved = {key: each.to(device) if torch.is_tensor(each) else each for key, each in metrics.items()}
            setattr(trainer._logger_connector, name, moved)
        self._epoch_results = own["results"]

    def _log(self, stock: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        for name, value in self._epoch_results.pop(key, {}).items():
            result = self._loop.epoch_loop._results[key]
            setattr(result, name, value.to(getattr(result, name).device))
        stock(key, *args, **kwargs)

    def _advance(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        loop = self._loop.epoch_loop
        if self._plan is not None and not self._is_in_position:
            self._seek(self._plan, fetcher)
        if loop.batch_progress.current.ready == 0:
            self._epoch_results = {}
        if loop._accumulated_batches_reached() and not loop.restarting:
            self._run.between_steps(self, self._trainer.global_step)
        stock(fetcher)

    def _seek(self, plan: batches.BatchPlan, fetcher: Any) -> None:
        """After the script's own checkpoint too, since Lightning would read the epoch from its top."""
        self._is_in_position = True
        if (snapshot := self._run.snapshot) is not None and not snapshot[RUN]["is_final"]:
            self._set_progress(snapshot["trainer"]["loop"])
        epoch = self._loop.epoch_progress.current.processed
        if (done := self._loop.epoch_loop.batch_progress.current.ready) or epoch:
            plan.seek(epoch, done)
            iter(fetcher)
            fetcher.fetched = done
        self._load_again()

    def _finish(self, stock: Callable[[], None]) -> None:
        self._load_again()
        self._run.finish(self, self._trainer.global_step)
        stock()
