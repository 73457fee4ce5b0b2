"""Loops as users write them, against one process. Runs on two ranks, with Keras 3 and with tf-keras."""

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from exact import (
    IS_KERAS_3,
    JOINED,
    OWN,
    assert_reaches,
    compiled,
    dense,
    error,
    fit,
    in_all_families,
    in_both_modes,
    in_float64,  # noqa: F401
    keras,
    network,
    run,
)
from problem import RANK, SIZE, START, STEPS, assert_equal_on_all_ranks

Broadcast = hvd_keras.callbacks.BroadcastGlobalVariablesCallback
with_one_keras = pytest.mark.skipif(not IS_KERAS_3, reason="It is the same code under tf-keras.")


def unchanged(value):
    return value


def train(
    optimizer, data, wrap=unchanged, wrap_tape=unchanged, edit=unchanged, start=START, after_first=None
):
    weights = [tf.Variable(np.float64(start), name="kernel"), tf.Variable(np.ones((3, 2)), name="table")]

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = error(x @ weights[0] + tf.gather(weights[1], tf.argmax(x, 1)), y)
        gradients = wrap_tape(tape).gradient(loss, weights)
        optimizer.apply_gradients(zip(edit(gradients), weights, strict=True))

    run(step, [each[:1] for each in data])
    if after_first:
        after_first(weights)
    run(step, [each[1:] for each in data])
    return [each.numpy() for each in weights]


def summing(tape):
    return hvd.DistributedGradientTape(tape, op=hvd.Sum)


def halved(gradients):
    return [each / 2 for each in map(tf.convert_to_tensor, gradients)]


def clipped(gradients):
    return tf.clip_by_global_norm(gradients, 0.1)[0]


def test_wrapping_keeps_the_optimizer_and_all_that_was_set_on_it():
    def make():
        rate = keras.optimizers.schedules.ExponentialDecay(np.float64(0.1), 1, 0.5)
        more = {"gradient_accumulation_steps": 2} if IS_KERAS_3 else {}
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.5, use_ema=True, ema_momentum=0.5, **more)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        optimizer.note = "mine"
        return optimizer

    model = compiled(network(), optimizer := make())
    assert hvd_keras.DistributedOptimizer(optimizer) is optimizer and optimizer.note == "mine"
    assert_reaches(fit(model), fit(compiled(network(), make()), JOINED))
    anew = type(optimizer).from_config(optimizer.get_config())
    with pytest.raises(ValueError, match="made anew from a distributed optimizer"):
        train(anew, OWN)


@keras.utils.register_keras_serializable(package="Tests")
class Descent(keras.optimizers.SGD):
    pass


def test_a_registered_optimizer_loads_and_is_distributed_again(tmp_path):
    model = compiled(network(), hvd.DistributedOptimizer(Descent(0.1, momentum=0.9)))
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = hvd_keras.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.optimizer, Descent)
    assert_reaches(fit(loaded), fit(model))


@in_all_families
@in_both_modes
@pytest.mark.parametrize(
    "wrap_tape, edit",
    [
        (unchanged, unchanged),
        (summing, unchanged),
        (summing, halved),
        (lambda tape: summing(summing(tape)), unchanged),
        (unchanged, lambda gradients: hvd.grouped_allreduce(gradients, op=hvd.Sum)),
    ],
    ids=["optimizer", "tape", "edited", "two tapes", "by hand"],
)
def test_a_sum_is_taken_exactly_once(family, wrap, wrap_tape, edit, step_counter):
    weights = train(
        hvd.DistributedOptimizer(family.SGD(0.125 / SIZE), op=hvd.Sum), OWN, wrap, wrap_tape, edit
    )
    assert_reaches(weights, train(family.SGD(0.125), JOINED, edit=halved if edit is halved else unchanged))
    assert step_counter.step <= STEPS


@in_all_families
@in_both_modes
def test_a_plain_tape_is_reduced_after_a_distributed_one_was_used(family, wrap):
    weight, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(family.SGD(1.0), op=hvd.Sum)

    @wrap
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = weight * (RANK + 1)
        summing(tape).gradient(loss, weight)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step()
    assert weight.numpy() == -3


@with_one_keras
def test_edited_sums_stay_as_they_are_if_sparse_or_local():
    table, local = tf.Variable(tf.zeros([2])), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

    @tf.function
    def step():
        with summing(tf.GradientTape()) as tape:
            loss = (tf.gather(table, [0]) + local) * (RANK + 1)
        tape.register_local_source(local)
        rows, own = tape.gradient(loss, [table, local])
        optimizer.apply_gradients([(tf.math.scalar_mul(2.0, rows), table), (own * 2, local)])

    step()
    assert table.numpy().tolist() == [-6, 0] and local.numpy() == -(RANK + 1)


@in_all_families
@pytest.mark.parametrize("wrap_tape", [unchanged, summing])
def test_several_passes_with_a_tape(family, wrap_tape):
    optimizer = hvd.DistributedOptimizer(family.SGD(0.125 / SIZE / 2), op=hvd.Sum, backward_passes_per_step=2)
    pairs = [each.reshape(STEPS // 2, -1, each.shape[-1]) for each in JOINED]
    assert_reaches(train(optimizer, OWN, tf.function, wrap_tape), train(family.SGD(0.125), pairs))


@with_one_keras
@in_both_modes
def test_clipping_sees_reduced_gradients_or_is_refused(wrap):
    def make():
        return hvd.DistributedOptimizer(keras.optimizers.SGD(0.5))

    for edit in clipped, lambda gradients: clipped(halved(gradients)):
        weights = train(make(), OWN, wrap, hvd.DistributedGradientTape, edit)
        assert_reaches(weights, train(keras.optimizers.SGD(0.5), JOINED, edit=edit))
    with pytest.raises((ValueError, tf.errors.OpError), match='clipped its own gradient of "kernel:0"'):
        train(make(), OWN, wrap, edit=clipped)


@in_all_families
def test_an_overflow_on_one_rank_of_a_plain_tape_is_skipped_by_all(family):
    optimizer = keras.mixed_precision.LossScaleOptimizer(hvd.DistributedOptimizer(family.SGD(1.0)))
    weight = tf.Variable(0.0)
    optimizer.apply_gradients([(tf.constant(np.inf if RANK else 1, tf.float32), weight)])
    assert weight.numpy() == 0


@with_one_keras
@in_both_modes
def test_a_gan_whose_optimizers_share_a_layer(wrap):
    def gan(data, wrap, distribute, wrap_tape):
        shared, generator, critic = dense(3), dense(2), dense(1)
        for layer, width in (shared, 3), (generator, 3), (critic, 5):
            layer.build([None, width])
        optimizers = [distribute(keras.optimizers.Adam(0.125)) for _ in range(2)]

        @wrap
        def step(x, y):
            with tf.GradientTape() as first, tf.GradientTape() as second:
                fake, real = (critic(tf.concat([shared(x), each], 1)) for each in (generator(shared(x)), y))
                losses = error(fake, 1), error(fake, 0) + error(real, 1)
            sources = [[*shared.weights, *each.weights] for each in (generator, critic)]
            gradients = [
                first.gradient(losses[0], sources[0]),
                wrap_tape(second).gradient(losses[1], sources[1]),
            ]
            for optimizer, *pairs in zip(optimizers, gradients, sources, strict=True):
                optimizer.apply_gradients(zip(*pairs, strict=True))

        run(step, data)
        return [each for layer in (shared, generator, critic) for each in layer.get_weights()]

    together = gan(OWN, wrap, hvd.DistributedOptimizer, hvd.DistributedGradientTape)
    assert_reaches(together, gan(JOINED, unchanged, unchanged, unchanged))


def train_heads(optimizer, data, wrap, order):
    heads = [tf.Variable(np.float64(START)) for _ in range(3)]

    @wrap
    def step(x, y, used):
        with tf.GradientTape() as tape:
            loss = sum(error(x @ heads[index], y) for index in used)
        optimizer.apply_gradients(zip(tape.gradient(loss, heads), heads, strict=True))

    if hasattr(optimizer, "build"):
        optimizer.build(heads)
    run(step, [*data, order])
    return [each.numpy() for each in heads]


@in_both_modes
@pytest.mark.parametrize("passes", [1, 2])
def test_a_head_that_no_rank_used_stays_as_it_is(wrap, passes):
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(keras.optimizers.AdamW(0.125, weight_decay=0.5), **options)
    order = [(0,), (0,), (1,), (1,)]
    joined = [each.reshape(STEPS // passes, -1, each.shape[-1]) for each in JOINED]
    alone = train_heads(keras.optimizers.AdamW(0.125, weight_decay=0.5), joined, unchanged, order[::passes])
    assert_reaches(train_heads(optimizer, OWN, wrap, order), alone)


@with_one_keras
def test_traced_passes_that_reach_different_heads_are_right_or_refused():
    def make():
        return hvd.DistributedOptimizer(keras.optimizers.Adam(0.125), backward_passes_per_step=2)

    taking_turns = [(0,), (1,), (0,), (1,)]
    assert_reaches(*(train_heads(make(), OWN, wrap, taking_turns) for wrap in (tf.function, unchanged)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="reach other variables"):
        train_heads(make(), OWN, tf.function, [(0,), (0,), (1,), (0,)])


@with_one_keras
def test_a_traced_first_step_is_exact_though_the_broadcast_comes_after_it():
    def tutorial(root):
        optimizer = keras.optimizers.Adam(0.125)

        def broadcast(weights):
            hvd.broadcast_variables([*weights, *optimizer.variables], root)

        tape = hvd.DistributedGradientTape
        return train(optimizer, OWN, tf.function, tape, start=START + RANK, after_first=broadcast)

    assert_reaches(tutorial(0), train(keras.optimizers.Adam(0.125), JOINED))
    with pytest.raises(ValueError, match="To start from rank 1, broadcast before the first step"):
        tutorial(1)


@with_one_keras
def test_an_eager_loop_may_broadcast_after_its_first_step_but_not_never():
    def eager(after_first):
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.125))
        return train(optimizer, OWN, start=START + RANK, after_first=after_first)

    assert_equal_on_all_ranks(eager(lambda weights: hvd.broadcast_variables(weights, 0)))
    with pytest.raises(RuntimeError, match='Ranks 0 and 1 have different weights, such as "kernel:0"'):
        eager(None)


def test_fit_without_a_broadcast_is_right_or_raises():
    def make(is_frozen):
        model = network(seed=RANK)
        model.layers[0].trainable = not is_frozen
        return compiled(model, hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)))

    assert_reaches(fit(make(False)), fit(compiled(network(), keras.optimizers.SGD(0.125)), JOINED))
    with pytest.raises(tf.errors.OpError, match="Ranks 0 and 1 have different weights"):
        fit(make(True))


class Unbuilt(keras.Model):
    def __init__(self, seed):
        super().__init__()
        self.frozen, self.head = dense(4, seed, trainable=False), dense(2, seed)

    def call(self, x):
        return self.head(self.frozen(x))


class WithOwnStep(Unbuilt):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = error(self(data[0]), data[1])
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


@pytest.mark.parametrize(
    "make, options",
    [
        (lambda seed: network(seed=seed), {}),
        (lambda seed: keras.Sequential([dense(4, seed), dense(2, seed)]), {"steps_per_execution": 2}),
        (Unbuilt, {}),
        (Unbuilt, {"run_eagerly": True}),
        (WithOwnStep, {}),
        (WithOwnStep, {"run_eagerly": True}),
    ],
)
def test_the_callback_broadcasts_before_the_first_batch(make, options):
    model = compiled(make(RANK), hvd.DistributedOptimizer(keras.optimizers.Adam(0.125)), **options)
    alone = compiled(make(1), keras.optimizers.Adam(0.125), run_eagerly=True)
    assert_reaches(fit(model, callbacks=[Broadcast(1)]), fit(alone, JOINED))


@in_all_families
def test_the_callback_brings_the_optimizer_that_only_the_root_has_trained(family):
    def make(is_trained):
        model = compiled(Unbuilt(0 if is_trained else 5), family.Adam(0.125), run_eagerly=is_trained)
        if is_trained:
            fit(model, JOINED)
            model.optimizer.learning_rate = 0.0625
        return model

    model = make(RANK == 0)
    compiled(model, hvd.DistributedOptimizer(model.optimizer))
    assert_reaches(fit(model, callbacks=[Broadcast(0)]), fit(make(True), JOINED))


def test_the_callback_refuses_weights_that_an_eager_step_makes_only_in_training():
    class Late(Unbuilt):
        def call(self, x, training=False):
            return self.head(x) if training else x[:, :2]

    model = compiled(Late(RANK), hvd.DistributedOptimizer(keras.optimizers.SGD()), run_eagerly=True)
    with pytest.raises(RuntimeError, match="Build every layer before fit"):
        fit(model, callbacks=[Broadcast(0)])
