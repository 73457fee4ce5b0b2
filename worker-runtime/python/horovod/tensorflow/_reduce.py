"""Allreduce of dense and sparse tensors, with compression."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from horovod._roundel import ReduceOp, ReduceSpec, identify_thread
from horovod.common._basics import is_initialized, size
from horovod.common._compression import Compressor
from horovod.common.process_sets import ProcessSet, _id_of
from horovod.common.util import num_rank_is_power_2
from horovod.tensorflow import _ops, _origins
from horovod.tensorflow._kernels import OpKey


def op_key(name: str | None, process_set: ProcessSet, ignore_name_scope: bool = False) -> OpKey:
    if not name:
        # An eager kernel makes its request on this thread, but cannot ask Python for its role.
        identify_thread()
    return OpKey(name, _id_of(process_set), ignore_name_scope)


def run_compressed(
    collective: Callable[[Sequence[Any], OpKey, ReduceSpec], list[Any]],
    values: Sequence[Any],
    key: OpKey,
    spec: ReduceSpec,
    compression: type[Compressor],
) -> list[Any]:
    packed = [compression.compress(tf.convert_to_tensor(value)) for value in values]
    results = collective([tensor for tensor, _ in packed], key, spec)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]


def _gather_slices(slices: Sequence[Any], key: OpKey, spec: ReduceSpec) -> list[Any]:
    if spec.op not in (ReduceOp.Average, ReduceOp.Sum) or (spec.prescale, spec.postscale) != (1, 1):
        raise NotImplementedError(
            "IndexedSlices can only be summed or averaged, with no scale. Pass sparse_as_dense=True, "
            "or use tf.convert_to_tensor."
        )
    parts = [part for each in slices for part in (each.values, each.indices)]
    *gathered, members = _ops.allgather([*parts, [1]], key)
    results = []
    for each, values, indices in zip(slices, gathered[::2], gathered[1::2], strict=True):
        if spec.op == ReduceOp.Average:
            if values.dtype.is_integer:
                # To the type that `/` gives, since the count may not fit in that of the values.
                values = tf.cast(values, tf.float32 if values.dtype.size <= 2 else tf.float64)
            values = values / tf.cast(tf.size(members), values.dtype)
        results.append(tf.IndexedSlices(values, indices, each.dense_shape))
    return results


def allreduce(
    values: Sequence[Any], key: OpKey, spec: ReduceSpec, compression: type[Compressor]
) -> list[Any]:
    if (
        spec.op == ReduceOp.Adasum
        and is_initialized()
        and (key.process_set_id or not num_rank_is_power_2(size()))
    ):
        raise NotImplementedError("Adasum needs the global process set, and a power of two of ranks.")
    slices = [value for value in values if isinstance(value, tf.IndexedSlices)]
    others = [value for value in values if not isinstance(value, tf.IndexedSlices)]
    sparse = iter(_gather_slices(slices, key, spec) if slices else [])
    dense = iter(run_compressed(_ops.allreduce, others, key, spec, compression))
    results = [next(sparse if isinstance(value, tf.IndexedSlices) else dense) for value in values]
    _origins.mark_reduced(results, key.process_set_id)
    return results
