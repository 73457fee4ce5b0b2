"""Horovod for `tf.keras`, be that Keras 3 or tf-keras."""

from typing import Any as _Any

from horovod import tensorflow as _hvd
from horovod._keras.functions import *
from horovod.common._compression import Compressor as _Compressor
from horovod.common._interface import *
from horovod.tensorflow._gradients import Groups as _Groups
from horovod.tensorflow.compression import Compression as Compression
from horovod.tensorflow.keras import callbacks as callbacks
from horovod.tensorflow.keras import elastic as elastic


def DistributedOptimizer(
    optimizer: _Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[_Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: _Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> _Any:
    """Make this optimizer average or sum its gradients over all ranks, and return it."""
    return _hvd.DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
