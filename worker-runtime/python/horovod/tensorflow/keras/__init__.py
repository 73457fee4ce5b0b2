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
    """Make `optimizer` reduce its gradients over all ranks before it applies them.

    Args:
        optimizer: An optimizer of Keras. It is changed in place.
        name: Accepted for Horovod's sake. It changes nothing.
        device_dense: Accepted for Horovod's sake. It changes nothing.
        device_sparse: Accepted for Horovod's sake. It changes nothing.
        compression: How gradients are made smaller on their way.
        sparse_as_dense: Whether sparse gradients travel as dense ones.
        gradient_predivide_factor: Gradients are divided by this before an average, and multiplied after.
        op: `Average` or `Sum`.
        backward_passes_per_step: How many gradients each rank adds up before one reduction and one update.
        average_aggregated_gradients: Whether that sum is divided by `backward_passes_per_step`.
        num_groups: Deprecated for `groups`.
        groups: How many groups the gradients travel in, or the variables of each. Only graphs use it.
        process_set: The ranks that train together. On others, gradients stay as they are.
        scale_local_gradients: Whether gradients that stay on their rank are divided by the number of ranks.

    Returns:
        `optimizer`.

    Raises:
        ValueError: An option is not valid.
    """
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
