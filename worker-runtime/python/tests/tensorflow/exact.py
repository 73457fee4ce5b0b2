"""The regression of `problem` in float64, where ranks and one process differ by no more than rounding."""

import numpy as np
import problem
import pytest
import tensorflow as tf

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
# The generations of optimizers that this Keras has.
FAMILIES = [keras.optimizers] if IS_KERAS_3 else [keras.optimizers, keras.optimizers.legacy]
OWN = tuple(each.astype("float64") for each in problem.OWN)
JOINED = tuple(each.astype("float64") for each in problem.joined())

in_all_families = pytest.mark.parametrize("family", FAMILIES, ids=["current", "legacy"][: len(FAMILIES)])
in_both_modes = pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "function"])


@pytest.fixture(autouse=True)
def in_float64():
    keras.backend.set_floatx("float64")
    keras.mixed_precision.set_global_policy("float64")
    yield
    keras.backend.set_floatx("float32")
    keras.mixed_precision.set_global_policy("float32")


def dense(units, seed=0, **options):
    start = keras.initializers.RandomNormal(stddev=0.5, seed=seed + units)
    return keras.layers.Dense(units, kernel_initializer=start, **options)


def network(*middle, seed=0):
    return keras.Sequential([keras.Input([3]), dense(4, seed, activation="tanh"), *middle, dense(2, seed)])


def compiled(model, optimizer, loss="mse", **options):
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def fit(model, data=OWN, **options):
    # For arrays, tf-keras traces a pipeline of its own in each call.
    model.fit(tf.data.Dataset.from_tensor_slices(data), shuffle=False, verbose=0, **options)
    return model.get_weights()


def run(step, data):
    for batch in zip(*data, strict=True):
        step(*batch)


def error(predicted, y):
    return tf.reduce_mean(tf.square(predicted - y))


def assert_reaches(weights, expected):
    problem.assert_equal_on_all_ranks(weights)
    assert_close(weights, expected)


def assert_close(values, expected):
    for actual, wanted in zip(values, expected, strict=True):
        assert np.asarray(actual).dtype == np.asarray(wanted).dtype
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-11)
