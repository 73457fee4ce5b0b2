"""Attaches to the trainers, and to `torch.distributed`, if the script imports them."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from horovod._restarts import warm
from horovod._restarts.imports import watcher

_TRAINERS = "horovod.torch._trainers"


def run() -> None:
    watcher.install()
    watcher.after("transformers.trainer", _attach_to_hugging_face)
    for package in "lightning.pytorch", "pytorch_lightning":
        watcher.after(f"{package}.trainer.trainer", _attach_to_lightning)
    watcher.after("torch.distributed.rendezvous", _attach_to_rendezvous)
    warm.take_over()


def _is_agents_rank() -> bool:
    """A launcher within the job, such as torchrun, gives its processes another id."""
    return os.environ.get("TORCHELASTIC_RUN_ID") == os.environ.get("ROUNDEL_RUN_ID", "")


def _divert(owner: object, name: str, module: str, function: str) -> None:
    """Calls go to `function`, with the stock one as its first argument. `module` is loaded only then."""
    stock: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(stock)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if not _is_agents_rank():
            return stock(*args, **kwargs)
        return getattr(importlib.import_module(module), function)(stock, *args, **kwargs)

    setattr(owner, name, diverted)


def _attach_to_hugging_face(module: ModuleType) -> None:
    _divert(module.Trainer, "train", f"{_TRAINERS}.hugging_face", "train")


def _attach_to_lightning(module: ModuleType) -> None:
    _divert(module.Trainer, "__init__", f"{_TRAINERS}.lightning", "initialize")
    _divert(module.Trainer, "fit", f"{_TRAINERS}.lightning", "fit")


def _attach_to_rendezvous(module: ModuleType) -> None:
    if hasattr(module, "_create_c10d_store"):
        _divert(module, "_create_c10d_store", "horovod._restarts.store", "connect")
