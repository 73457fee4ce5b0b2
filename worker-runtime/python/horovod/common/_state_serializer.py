"""The way of a state's last commit into a checkpoint, and back."""

import importlib
import sys
from typing import Any

from horovod._roundel import StoredCheckpoint
from horovod.common._basics import rank
from horovod.common._decoder import deserialize
from horovod.common._encoder import Serialized, serialize
from horovod.common._serialization import Region, TensorCodec
from horovod.common._state import State


class StateSerializer:
    """What the native checkpointer calls, on any thread, to get a state into a checkpoint and out of one."""

    def __init__(self, state: State) -> None:
        self._state, self._codec = state, state._codec
        # A state of the script's own says nothing of its framework.
        if type(self._codec) is TensorCodec and "horovod.torch" in sys.modules:
            self._codec = importlib.import_module("horovod.torch.elastic._codec").TorchCodec(to_devices=True)
        self._import_codec = self._codec
        # A job with shards keeps its ranks for as long as its processes run.
        self._writes_only_shards = state._is_sharded() and rank() != 0

    def export_obstacle(self) -> str | None:
        return self._state._export_obstacle()

    def export(self) -> dict[str, Any]:
        return self._state.export_commit()

    def end_export(self) -> None:
        self._state._end_export()

    def non_finite_weights(self, exported: dict[str, Any]) -> list[str]:
        return list(self._state._non_finite_weights(exported))

    def serialize(self, exported: dict[str, Any]) -> Serialized:
        return serialize(exported, self._codec, self._writes_only_shards)

    def begin_load(self, tensors: list[tuple[str, list[int]]]) -> list[Region | None]:
        """Takes the name and shape of each stored tensor, and returns the block to read of each."""
        self._import_codec = self._state._import_codec() or self._codec
        return [self._import_codec.region(name, shape) for name, shape in tensors]

    def load(self, checkpoint: StoredCheckpoint) -> None:
        stored = deserialize(checkpoint, self._import_codec)
        try:
            self._require_same_names(stored, self.export())
        finally:
            self.end_export()
        self._state.import_commit(stored)

    def _require_same_names(self, stored: dict[str, Any], own: dict[str, Any]) -> None:
        """A script may gain a number or a text. Any other difference would leave part of the state behind."""
        theirs, ours = _script_names(stored), _script_names(own)
        dropped = [name for name in theirs if name not in own and not hasattr(self._state, name)]
        unfilled = [name for name in ours if name not in theirs and not _is_trivial(own[name])]
        if dropped or unfilled:
            raise ValueError(
                f"The checkpoint holds {theirs}, and the state holds {ours}. Give the state the checkpoint's "
                "names, or start a new run and take what you need from hvd.elastic.load_checkpoint."
            )


def _script_names(values: dict[str, Any]) -> list[str]:
    """Names with a dot are Roundel's own."""
    return sorted(name for name, value in values.items() if "." not in name and value is not None)


def _is_trivial(value: object) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, list | dict | tuple) and not value)
