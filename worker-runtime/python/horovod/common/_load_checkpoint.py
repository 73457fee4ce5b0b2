"""`load_checkpoint`, for every framework."""

import os
import warnings
from typing import Any

from horovod._roundel import Checkpoints, flag
from horovod.common._decoder import deserialize
from horovod.common._serialization import TensorCodec


def open_checkpoints(location: str | os.PathLike[str], step: int | None) -> Checkpoints:
    location = os.fspath(location)
    return Checkpoints(location if "://" in location else os.path.realpath(location), step)


def is_pickle_allowed(argument: bool | None) -> bool:
    return flag("ROUNDEL_ALLOW_PICKLE") if argument is None else argument


def load_values(
    codec: TensorCodec, location: str | os.PathLike[str], step: int | None, allow_pickle: bool | None
) -> dict[str, Any]:
    loaded_step, damage, checkpoint = open_checkpoints(location, step).read(is_pickle_allowed(allow_pickle))
    if damage:
        warnings.warn(f"{' '.join(damage)} Loaded that of step {loaded_step}.", stacklevel=3)
    values = deserialize(checkpoint, codec)
    return {name: value for name, value in values.items() if name not in codec.private_names}


def load_checkpoint(
    location: str | os.PathLike[str], step: int | None = None, *, allow_pickle: bool | None = None
) -> dict[str, Any]:
    """Return the values of a job's state from a checkpoint, with its tensors as NumPy arrays.

    Args:
        location: The path or URL of one run's folder, or of one checkpoint's manifest.
        step: The step of the checkpoint. By default the latest that is not damaged is used.
        allow_pickle: Whether to load values that are not ordinary data, which can run any code. By default
            `ROUNDEL_ALLOW_PICKLE` decides, and without it they are an error.
    """
    return load_values(TensorCodec(), location, step, allow_pickle)
