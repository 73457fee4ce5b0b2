"""Turns the samples of a micro-batch into arrays, and those into tensors."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import tensorflow as tf
from horovod.common._batch_schedule import MicroBatch
from horovod.common._global_batches import seed_host_generators
from horovod.common._samples import IndexedSamples, Samples
from horovod.tensorflow import _seeding

Collate = Callable[[list[Any]], Any]

# Each thread of tf.data takes one sample at a time.
_MAX_PARALLEL_CALLS = 32


def _map_parts(function: Callable[..., Any], *alike: Any) -> Any:
    """Like `tf.nest.map_structure`, but a list of numbers or texts is one value, as it is for tf.data."""
    first = alike[0]
    if isinstance(first, Mapping):
        return {key: _map_parts(function, *(each[key] for each in alike)) for key in first}
    is_list_of_arrays = isinstance(first, list) and any(getattr(each, "shape", None) for each in first[:1])
    if isinstance(first, tuple) or is_list_of_arrays:
        parts = [_map_parts(function, *each) for each in zip(*alike, strict=True)]
        if hasattr(first, "_fields"):
            return type(first)(*parts)
        return tuple(parts) if isinstance(first, tuple) else parts
    return None if first is None else function(*alike)


def _as_array(values: Any) -> Any:
    # NumPy's own type for bytes would drop zeros at their end.
    is_text = isinstance(values, list | tuple) and values and isinstance(values[0], bytes | str)
    return numpy.asarray(values, object if is_text else None)


def _stack(*values: Any) -> Any:
    try:
        return _as_array(values)
    except ValueError:
        shapes = sorted({numpy.shape(each) for each in values})
        raise ValueError(
            f"The samples of a micro-batch have the shapes {shapes}. Give GlobalBatches a collate_fn that "
            "pads them."
        ) from None


class Arrays:
    """A data set of arrays that have a row for each sample, alone or in tuples and dicts."""

    def __init__(self, arrays: Any) -> None:
        self._arrays = _map_parts(_as_array, arrays)
        lengths = {each.shape[:1] for each in tf.nest.flatten(self._arrays) if each is not None}
        if len(lengths) != 1 or () in lengths:
            shapes = _map_parts(numpy.shape, self._arrays)
            raise ValueError(f"The arrays of a data set must have the same number of rows, and are {shapes}.")
        self._length: int = lengths.pop()[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: int | Sequence[int]) -> Any:
        return _map_parts(lambda array: array[rows], self._arrays)


def as_dataset(data: Any) -> Any:
    """Take arrays as `fit` does, and refuse its kinds of data that have no single samples to seek."""
    if isinstance(data, tf.data.Dataset):
        raise TypeError(
            "GlobalBatches cannot seek in a tf.data.Dataset. Give it the arrays or file names that the "
            "pipeline begins with and its map function as `transform`, or a data set of shards."
        )
    bases = {(kind.__name__, "keras" in kind.__module__) for kind in type(data).__mro__}
    if bases & {("PyDataset", True), ("Sequence", True)}:
        raise TypeError(
            f"{type(data).__name__} gives whole batches, and GlobalBatches makes its own. Give it an object "
            "whose __getitem__ returns one sample."
        )
    return Arrays(data) if isinstance(data, tuple | dict | numpy.ndarray | tf.Tensor) else data


def read_arrays(
    samples: Samples, collate: Collate | None, micro_batch: MicroBatch, seed: Callable[[int], None]
) -> Any:
    if collate is None and isinstance(samples, IndexedSamples) and isinstance(samples.dataset, Arrays):
        return samples.dataset[samples.indices(micro_batch)]
    read = samples.read(micro_batch, seed)
    return _map_parts(_stack, *read) if collate is None else collate(read)


def read_without_tensorflow(samples: Samples, collate: Collate | None, micro_batch: MicroBatch) -> Any:
    return read_arrays(samples, collate, micro_batch, seed_host_generators)


def as_tensors(arrays: Any) -> Any:
    def convert(each: Any) -> Any:
        return tf.convert_to_tensor(each) if isinstance(each, numpy.ndarray) else each

    with tf.device("/device:CPU:0"):
        return tf.nest.map_structure(convert, arrays)


class Transform:
    """Has tf.data apply a function to all samples of a micro-batch in parallel, each with its own seed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # An earlier trace of a `tf.function` would draw from the ops' own state.
        self._function = getattr(function, "python_function", function)
        self._traced = tf.function(self._apply, autograph=False, reduce_retracing=True)

    def __call__(self, tensors: Any, micro_batch: MicroBatch) -> Any:
        with tf.device("/device:CPU:0"):
            return self._traced(tensors, _seeding.as_tensor(micro_batch.seed("transform")))

    def _apply(self, tensors: Any, seed: Any) -> Any:
        # tf.data would stack the parts of a list.
        parts = tuple(tf.nest.flatten(tensors))
        count = tf.shape(next(each for each in parts if each is not None), tf.int64)[0]

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def apply_to_one(sample_parts: Any, own_seed: Any) -> Any:
            sample = tf.nest.pack_sequence_as(tensors, list(sample_parts))
            with _seeding.drawing_apart(own_seed):
                result = tf.function(self._function)(*(sample if type(sample) is tuple else [sample]))
            _refuse_variables(tf.compat.v1.get_default_graph())
            return result

        options = tf.data.Options()
        # Both would cost more in each micro-batch than they gain.
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
        samples = tf.data.Dataset.from_tensor_slices((parts, _seeding.spread(seed, count)))
        calls = min(os.cpu_count() or 1, _MAX_PARALLEL_CALLS)
        return samples.map(apply_to_one, calls).batch(count).with_options(options).get_single_element()


def _refuse_variables(graph: Any) -> None:
    # A lookup table is a resource too, but has no type and shape noted on its handle.
    if any(
        getattr(each, "_handle_data", None) for each in graph.external_captures if each.dtype == tf.resource
    ):
        raise ValueError(
            "transform uses a variable, such as a random generator's, so its result would depend on which "
            "samples came before. Draw from tf.random there, and put Keras's random layers in the model."
        )
