"""Training with `model.fit` that goes on when workers come and go."""

from horovod._keras.elastic import (
    CommitStateCallback,
    KerasState,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
    run,
)
from horovod.common._per_rank import PerRank

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "PerRank",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
