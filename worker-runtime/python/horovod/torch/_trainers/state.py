"""A worker's snapshots as a state, which the runtime commits and writes to checkpoints."""

from typing import Any, NamedTuple

import torch
from horovod._roundel import CommitRecord, StoredCheckpoint
from horovod.common._basics import local_rank
from horovod.common._decoder import deserialize
from horovod.common._encoder import Serialized, serialize
from horovod.torch._trainers.encoding import Encoded, decode
from horovod.torch._trainers.memory import Header, SnapshotMemory
from horovod.torch.elastic import _snapshot
from horovod.torch.elastic._codec import TorchCodec

# The keys of a snapshot and of a checkpoint, beside "model" and "trainer".
RUN, RANKS = "trainer.run", "trainer.ranks"


class Pending(NamedTuple):
    header: Header
    values: Encoded


def own_values(snapshot: dict[str, Any], rank: int) -> Any:
    """What one rank had for itself. Each has encoded its own, so that the others need only copy that."""
    return decode(memoryview(bytearray(snapshot[RANKS][rank])))


class SnapshotState:
    """It is also its own serializer."""

    def __init__(self, memory: SnapshotMemory) -> None:
        self._commit_record, self._memory, self._codec = CommitRecord(), memory, TorchCodec(to_devices=False)
        # What the next commit writes. Without it the commit is the snapshot that the memory has.
        self.pending: Pending | None = None
        self.is_started = False
        self.imported: dict[str, Any] | None = None

    def save(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None and local_rank() == 0:
            with self._memory.writing(pending.header) as memory:
                pending.values.write(memory)

    def _is_sharded(self) -> bool:
        return False

    def export_obstacle(self) -> None:
        return None

    def export(self) -> dict[str, Any]:
        if not self.is_started:
            return {}
        values: dict[str, Any] = decode(self._memory.pin())
        return values | {RANKS: [own_values(values, rank) for rank in range(len(values[RANKS]))]}

    def end_export(self) -> None:
        self._memory.unpin()

    def non_finite_weights(self, exported: dict[str, Any]) -> list[str]:
        """Only a trained weight counts, since any other may be a mask."""
        weights: dict[str, torch.Tensor] = exported.get("model", {})
        trained = {name: weights[name] for name in weights.keys() & exported.get(RUN, {}).get("trained", ())}
        return list(_snapshot.non_finite(trained, "model", lambda path: False))

    def serialize(self, exported: dict[str, Any]) -> Serialized:
        return serialize(exported, self._codec)

    def begin_load(self, tensors: list[object]) -> list[None]:
        return [None] * len(tensors)

    def load(self, checkpoint: StoredCheckpoint) -> None:
        values = deserialize(checkpoint, self._codec)
        if RUN not in values:
            raise ValueError("The checkpoint is of hvd.elastic.run, and not of a trainer. Start a new run.")
        self.imported = values | {RANKS: [bytes(Encoded(each).to_bytes()) for each in values[RANKS]]}
