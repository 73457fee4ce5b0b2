"""`load_checkpoint`."""

import os
import warnings
from typing import Any

from horovod._roundel import read_checkpoint
from horovod.common._serialization import deserialize
from horovod.torch.elastic._snapshot import TorchCodec
from horovod.torch.elastic._structure import STRUCTURE

__all__ = ["load_checkpoint"]


def load_checkpoint(location: str | os.PathLike[str], step: int | None = None) -> dict[str, Any]:
    """Return the values of a job's state from a checkpoint.

    Whatever has a `state_dict` comes back as that dict, with its tensors on the CPU. A checkpoint is a
    pickle, so load only those that you trust.

    Args:
        location: The path or URL of one run's folder.
        step: The step of the checkpoint. By default the latest that is not damaged is used.
    """
    location = os.fspath(location)
    checkpoint = read_checkpoint(location if "://" in location else os.path.realpath(location), step)
    if checkpoint.damage:
        warnings.warn(f"{' '.join(checkpoint.damage)} Loaded that of step {checkpoint.step}.", stacklevel=2)
    values = deserialize(checkpoint.parts, TorchCodec(to_devices=False))
    return {name: value for name, value in values.items() if name != STRUCTURE}
