"""Horovod for Keras on TensorFlow."""

from typing import Any as _Any

from horovod import tensorflow as _hvd
from horovod._keras.functions import *
from horovod.common._compression import Compressor as _Compressor
from horovod.common._interface import *
from horovod.keras import callbacks as callbacks
from horovod.keras import elastic as elastic
from horovod.tensorflow import _variables
from horovod.tensorflow._gradients import Groups as _Groups
from horovod.tensorflow.compression import Compression as Compression


def DistributedOptimizer(
    optimizer: _Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[_Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: _Groups = None,
) -> _Any:
    """Make this optimizer average or sum its gradients over all ranks, and return it."""
    return _hvd.DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
    )


def PartialDistributedOptimizer(
    optimizer: _Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[_Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: _Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: _Any = None,
    scale_local_gradients: bool = True,
) -> _Any:
    """`DistributedOptimizer`, but the gradients of `local_layers` stay on their rank. Build those first."""
    local = _variables.of_layers(local_layers)
    distributed = _hvd.DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in local:
        distributed.register_local_var(weight)
    return distributed
