"""`load_checkpoint`."""

import os
import warnings
from typing import Any

from horovod._roundel import Store
from horovod.common._checkpoint_file import read_furthest
from horovod.torch.elastic._snapshot import TorchCodec
from horovod.torch.elastic._structure import STRUCTURE

__all__ = ["load_checkpoint"]


def load_checkpoint(location: str | os.PathLike[str], step: int | None = None) -> dict[str, Any]:
    """Return the values of a job's state from its furthest checkpoint, or from that of `step`.

    `location` is the path or URL of one run's folder. Whatever has a `state_dict` comes back as that
    dict, with its tensors on the CPU. A checkpoint is a pickle, so load only those that you trust.
    """
    location = os.fspath(location)
    parent, _, run = (
        (location if "://" in location else os.path.realpath(location)).rstrip("/").rpartition("/")
    )
    store = Store(f"{parent}/")
    steps = [found for found, _ in store.steps(run) if step in (None, found)]
    if not steps:
        raise FileNotFoundError(f"{location} has no checkpoint{'' if step is None else f' of step {step}'}.")
    checkpoint, damage = read_furthest(store, run, steps, TorchCodec(to_devices=False))
    if checkpoint is None:
        raise ValueError(" ".join(damage))
    if damage:
        warnings.warn(f"{' '.join(damage)} Loaded that of step {checkpoint.reading.step}.", stacklevel=2)
    return {name: value for name, value in checkpoint.values.items() if name != STRUCTURE}
