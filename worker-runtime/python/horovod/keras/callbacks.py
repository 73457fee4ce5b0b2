"""Callbacks for `model.fit`."""

from horovod._keras.callbacks import BestModelCheckpoint as _BestModelCheckpoint
from horovod._keras.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback
from horovod._keras.schedules import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BestModelCheckpoint(_BestModelCheckpoint):
    """Saves only the best model. Set its `filepath` before training.

    Args:
        monitor: The metric that says which model is best.
        verbose: With 1, each check prints a line.
        mode: "min", "max" or "auto": which way of the metric is better.
        save_freq: "epoch", or the number of batches between two checks.
    """

    def __init__(
        self, monitor: str = "val_loss", verbose: int = 0, mode: str = "auto", save_freq: str | int = "epoch"
    ) -> None:
        super().__init__(monitor, verbose, False, mode, save_freq)
