"""`SyncBatchNormalization` is an ordinary layer. Runs on two ranks, with Keras 3 and with tf-keras."""

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from exact import (
    IS_KERAS_3,
    JOINED,
    OWN,
    assert_close,
    assert_reaches,
    compiled,
    fit,
    in_both_modes,
    in_float64,  # noqa: F401
    keras,
    network,
)
from horovod.common import _basics
from problem import RANK

Plain, Synced = keras.layers.BatchNormalization, hvd.SyncBatchNormalization


def with_two(kind):
    return network(kind(momentum=0.5), keras.layers.Activation("tanh"), kind(momentum=0.5))


def test_two_layers_without_names_train_also_when_cloned_or_loaded(tmp_path):
    if RANK == 0:
        # From here on Keras numbers the layers of the ranks differently.
        with_two(Synced)
    model = compiled(with_two(Synced), hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)))
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    copies = [compiled(clone, hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)), run_eagerly=True)]
    for ending in ["keras", "h5"]:
        model.save(path := str(tmp_path / f"model.{ending}"))
        copies.append(keras.models.load_model(path, compile=False))
        compiled(copies[-1], hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)), run_eagerly=True)
    copies.append(hvd_keras.load_model(tmp_path / "model.keras"))
    copies[-1].run_eagerly = True
    alone = fit(compiled(with_two(Plain), keras.optimizers.SGD(0.125), run_eagerly=True), JOINED)
    for each in (model, *copies):
        assert_reaches(fit(each), alone)


@in_both_modes
@pytest.mark.parametrize("rows, is_masked", [(1, False), (0, False), (2, True)])
def test_uneven_and_masked_batches_are_differentiated_twice(wrap, rows, is_masked):
    random = np.random.default_rng(0)
    x, direction = random.normal(3, size=(2, 5, 4, 2))
    mask = random.random((5, 4)) < 0.6

    def derivatives(layer, own):
        inputs = tf.constant(x[own])
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = layer(inputs, training=True, mask=tf.constant(mask[own]) if is_masked else None)
                loss = tf.reduce_sum(tf.sin(y) * direction[own])
            first = inner.gradient(loss, inputs)
            penalty = tf.reduce_sum(tf.square(first))
        return y, first, outer.gradient(penalty, inputs)

    own, synced, plain = slice(rows, None) if RANK else slice(rows), Synced(), Plain()
    results = wrap(lambda: derivatives(synced, own))()
    assert_close(results, [each[own] for each in derivatives(plain, slice(None))])
    assert_reaches(synced.get_weights(), plain.get_weights())


def test_it_is_the_plain_layer_before_init(monkeypatch):
    monkeypatch.setattr(_basics, "is_initialized", lambda: False)
    model, plain = with_two(Synced), with_two(Plain)
    for training in True, False:
        assert_close([model(OWN[0][0], training=training)], [plain(OWN[0][0], training=training)])


@pytest.mark.skipif(IS_KERAS_3, reason="Only tf-keras takes a tensor for `training`.")
def test_one_rank_may_infer_alone_when_training_is_a_tensor():
    layer, x = Synced(), tf.constant(OWN[0][0])
    call = tf.function(lambda training: layer(x, training=training))
    assert_close([call(tf.constant(True))], [Plain()(JOINED[0][0], training=True)[4 * RANK :][:4]])
    if RANK == 0:
        assert_close([call(tf.constant(False))], [layer(x)])


def test_one_rank_exports_it_without_horovods_ops(tmp_path):
    """Each rank takes one way, so none can lean on a collective."""
    keras.backend.set_floatx("float32")
    keras.mixed_precision.set_global_policy("float32")
    model, x = with_two(Synced), np.float32(OWN[0][0][:1])
    model(np.float32(OWN[0][0]), training=True)
    if RANK == 0:
        model.export(str(tmp_path))
    else:
        tf.saved_model.save(model, str(tmp_path))
    assert b"Roundel" not in (tmp_path / "saved_model.pb").read_bytes()
    (served,) = tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(x)).values()
    np.testing.assert_allclose(served, model(x), atol=1e-6)

    if RANK == 0:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    else:
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
    flatbuffer = converter.convert()
    assert flatbuffer[4:8] == b"TFL3" and b"Roundel" not in flatbuffer
