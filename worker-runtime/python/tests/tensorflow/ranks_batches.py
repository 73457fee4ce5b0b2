"""`GlobalBatches` on ranks, against one process that Horovod has no part in."""

import os
import random

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from exact import FAMILIES, IS_KERAS_3, assert_close, assert_reaches, compiled, dense, keras, network
from exact import in_float64 as in_float64
from problem import RANK, SIZE

GlobalBatches = hvd.elastic.GlobalBatches
_random = np.random.default_rng(1)
# Steps of 10, 10 and 3 samples. A full one has micro-batches of 4, 4 and 2, and the last leaves ranks idle.
X, Y = _random.normal(size=(23, 3)), _random.normal(size=(23, 2))
SIZES = {"batch_size": 10, "micro_batch_size": 4}


def batches_of(model, data=(X, Y), **options):
    return GlobalBatches(data, model, **SIZES | options)


def plain_fit(model, data=(X, Y), batch_size=10, **options):
    batches = tf.data.Dataset.from_tensor_slices(data).batch(batch_size)
    return model.fit(batches, shuffle=False, verbose=0, **options).history


def of_all_ranks(values):
    return [each for own in hvd.allgather_object(values) for each in own]


class Cut(Exception):
    pass


class CutAt(keras.callbacks.Callback):
    """Leaves `fit` after a commit, as a resize does."""

    def __init__(self, batches, steps):
        super().__init__()
        self.batches, self.steps = batches, list(steps)

    def commit(self):
        if self.steps[:1] == [self.batches.steps_done]:
            self.steps.pop(0)
            self.saved = self.batches.state_dict()
            raise Cut


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_has_the_weights_and_the_history_of_one_process(family):
    def make(wrap):
        rate = keras.optimizers.schedules.ExponentialDecay(0.0625, 1, 0.5)
        model = network(dense(3, kernel_regularizer=keras.regularizers.L2(0.125)))
        return compiled(model, wrap(family.Adam(rate, global_clipnorm=0.25)), metrics=["mae"])

    model, alone = make(hvd.DistributedOptimizer), make(lambda optimizer: optimizer)
    history = model.fit(batches_of(model, epochs=2, shuffle=False), validation_data=(X, Y), verbose=0).history
    expected = plain_fit(alone, epochs=2, validation_data=(X, Y))
    assert_reaches(model.get_weights(), alone.get_weights())
    assert history.keys() == expected.keys() == {"loss", "mae", "val_loss", "val_mae"}
    for name in history:
        np.testing.assert_allclose(history[name], expected[name], rtol=1e-6)


def test_a_rank_that_never_has_a_micro_batch_follows_with_sparse_gradients_and_loss_scaling():
    words = np.arange(46).reshape(23, 2) % 7

    def make(wrap):
        table = keras.layers.Embedding(7, 3, embeddings_initializer=keras.initializers.RandomNormal(seed=1))
        model = keras.Sequential([keras.Input([2], dtype="int64"), table, keras.layers.Flatten(), dense(2)])
        optimizer = keras.mixed_precision.LossScaleOptimizer(wrap(keras.optimizers.SGD(0.125)))
        return compiled(model, optimizer, metrics=["mae"])

    model, alone = make(hvd.DistributedOptimizer), make(lambda optimizer: optimizer)
    batches = batches_of(model, (words, Y), micro_batch_size=10, shuffle=False)
    history = model.fit(batches, verbose=0).history
    np.testing.assert_allclose(history["mae"], plain_fit(alone, (words, Y))["mae"], rtol=1e-6)
    assert_reaches(model.get_weights(), alone.get_weights())


def test_callbacks_see_one_run_although_fit_is_called_again_and_again():
    def train(cuts):
        model = compiled(
            network(keras.layers.Dropout(0.25)), hvd.DistributedOptimizer(keras.optimizers.SGD(0.125))
        )
        batches, seen = batches_of(model, epochs=9), []
        cut = CutAt(batches, cuts)
        cut.epoch = cut.batch = 0
        while True:
            callbacks = [
                hvd_keras.elastic.CommitStateCallback(cut),
                hvd_keras.elastic.UpdateBatchStateCallback(cut),
                hvd_keras.elastic.UpdateEpochStateCallback(cut),
                keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.75),
                keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=9),
                keras.callbacks.EarlyStopping("loss", min_delta=9, patience=3, restore_best_weights=False),
                keras.callbacks.LambdaCallback(
                    on_batch_end=lambda batch, logs: seen.append((cut.epoch, cut.batch))
                ),
            ]
            try:
                model.fit(batches, callbacks=callbacks, verbose=0)
                # As after a resize that comes when the training function has returned.
                return model.fit(batches, callbacks=callbacks, verbose=0).history, seen, model.get_weights()
            except Cut:
                batches.load_state_dict(cut.saved)

    # Within an epoch, after its last step, after its end, and after the stop.
    (history, seen, weights), calm = train([2, 3, 3, 7, 12, 12]), train([])
    assert (history, seen) == calm[:2] and seen == [
        (epoch, batch) for epoch in range(4) for batch in (1, 2, 3)
    ]
    assert_reaches(weights, calm[2])


def test_initial_epoch_seeks_and_a_later_fit_goes_on():
    model = compiled(network(), hvd.DistributedOptimizer(keras.optimizers.SGD()), run_eagerly=True)
    batches = batches_of(model, epochs=4)
    assert model.fit(batches, initial_epoch=2, epochs=3, verbose=0).epoch == [2]
    assert model.fit(batches, verbose=0).epoch == [3] and batches.steps_done == 6


def test_a_loop_with_a_tape_clips_the_gradient_of_the_global_batch():
    model, alone = network(), network()
    optimizer, plain = hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)), keras.optimizers.SGD(0.125)

    def passes(model, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        return loss, tape.gradient(loss, model.trainable_variables)

    def update(optimizer, model, gradients):
        clipped, _ = tf.clip_by_global_norm(gradients, 0.25)
        optimizer.apply_gradients(zip(clipped, model.trainable_variables, strict=True))

    for step in batches_of(model, shuffle=False, optimizer=optimizer):
        for x, y in step:
            loss, gradients = passes(model, x, y)
            step.add(gradients)
            step.record(loss=loss)
        update(optimizer, model, step.gradients())
        rows = slice(10 * step.number, 10 * step.number + step.samples)
        loss, gradients = passes(alone, X[rows], Y[rows])
        update(plain, alone, gradients)
        assert_close([step.mean("loss")], [loss])
    assert step.ends_epoch and len(step) == (RANK == 0)
    assert_reaches(model.get_weights(), alone.get_weights())


DRAWS = {
    "uniform": lambda: tf.random.uniform([8]),
    "integers": lambda: tf.random.uniform([8], 0, 1000, tf.int32),
    "normal": lambda: tf.random.normal([8], seed=1),
    "truncated": lambda: tf.random.truncated_normal([8]),
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 1000]), 8),
    "gamma": lambda: tf.random.gamma([4], [1.0, 2.0]),
    "poisson": lambda: tf.random.poisson([4], [900.0, 1000.0]),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "generator": lambda: tf.random.get_global_generator().normal([8]),
} | ({"keras": lambda: keras.random.normal([8])} if IS_KERAS_3 else {})


def test_a_micro_batch_draws_the_same_numbers_whatever_came_before():
    def draw(first_epoch, wrap):
        layers = [keras.layers.Dropout(0.5), *(keras.layers.RandomBrightness(0.1, seed=3) for _ in "ab")]
        for layer in layers:
            layer(tf.ones([1, 8, 8, 1]))
        image = tf.fill([1, 8, 8, 1], 128.0)
        in_graph = wrap(
            lambda: (
                {name: each() for name, each in DRAWS.items()}
                | {str(index): layer(image, training=True) for index, layer in enumerate(layers)}
            )
        )
        batches = batches_of(layers, epochs=2)
        batches.load_state_dict(batches.state_dict() | {"epoch": first_epoch})
        return [
            {name: np.asarray(each).tobytes() for name, each in in_graph().items()}
            | {"python": random.random(), "numpy": np.random.random()}
            for step in batches
            for _ in step
            if step.epoch == 1 or not in_graph()
        ]

    draws = draw(0, tf.function)
    assert draws == draw(1, tf.function)
    everyone = of_all_ranks(draws)
    assert {name: len({each[name] for each in everyone}) for name in draws[0]} == dict.fromkeys(draws[0], 7)
    assert all(each["1"] == each["2"] for each in everyone)
    assert [each["uniform"] for each in draw(1, lambda function: function)] == [
        each["uniform"] for each in draws
    ]


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"index": index, "noise": [random.random(), np.random.random()], "process": os.getpid()}


class NoisyShards:
    shard_lengths = (9, 0, 6, 8)

    def read_shard(self, shard, start):
        first = sum(self.shard_lengths[:shard])
        return (Noisy()[first + offset] for offset in range(start, self.shard_lengths[shard]))


NAMES = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([0]), ["first"]), "other")


def with_more_noise(sample):
    total = 0.0
    for _ in tf.range(2):
        total = tf.random.normal([]) - total
    return sample | {"more": total, "name": NAMES.lookup(sample["index"])}


@pytest.mark.parametrize("kind", [Noisy, NoisyShards])
def test_workers_read_the_samples_and_numbers_that_the_rank_would(kind):
    def read(workers):
        batches = batches_of(tf.Variable(0.0), kind(), num_workers=workers, transform=with_more_noise)
        parts = [each for step in batches for each in step]
        return {name: np.concatenate([each[name] for each in parts]).tolist() for name in parts[0]}

    here, by_workers = read(0), read(2)
    assert {*here.pop("process")} == {os.getpid()} and os.getpid() not in by_workers.pop("process")
    assert here == by_workers and sorted(of_all_ranks(here["index"])) == list(range(23))
    assert len({*of_all_ranks(here["more"])}) == 23


class Failing(Noisy):
    def __init__(self, action):
        self.action = action

    def __getitem__(self, index):
        return self.action()


def first_step(batches, body=lambda step, batch: None):
    step = next(steps := iter(batches))
    try:
        for batch in step:
            body(step, batch)
    finally:
        steps.close()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os._exit(3), "exit code 3"),
        (lambda: tf.ones([512, 512]) @ tf.ones([512, 512]), "TensorFlow cannot run in a worker"),
    ],
)
def test_a_worker_that_fails_says_why(action, words):
    with pytest.raises(RuntimeError, match=words):
        first_step(batches_of(tf.Variable(0.0), Failing(action), num_workers=1))


def test_a_loop_that_cannot_be_right_is_refused():
    assert SIZE <= 3, "every rank must have a micro-batch"
    weight = tf.Variable(1.0)
    with pytest.raises(ValueError, match="no collective call"):
        first_step(batches_of(weight), lambda step, batch: hvd.allreduce(1))
    with pytest.raises(ValueError, match="A micro-batch has changed"):
        first_step(batches_of(weight), lambda step, batch: weight.assign_add(1))
    with pytest.raises(ValueError, match="no trainable variable of the model"):
        first_step(batches_of(weight), lambda step, batch: step.add([None], [tf.Variable(0.0)]))
    with pytest.raises(ValueError, match="transform uses a variable"):
        first_step(batches_of(weight, transform=lambda x, y: tf.random.get_global_generator().normal([])))
    batches = batches_of(weight)
    with pytest.raises(RuntimeError, match="Commit after"):
        first_step(batches, lambda step, batch: batches.state_dict())
    with pytest.raises(RuntimeError, match="Commit after"):
        for step in batches:
            list(step), batches.state_dict(), step.gradients()
    with pytest.raises(RuntimeError, match="left early"):
        for step in batches:
            next(iter(step))
    with pytest.raises(TypeError, match=r"cannot seek in a tf\.data\.Dataset"):
        batches_of(weight, tf.data.Dataset.range(5))
    with pytest.raises(ValueError, match="same number of rows"):
        batches_of(weight, (X, Y[1:]))
    with pytest.raises(ValueError, match="must be built"):
        batches_of(keras.Sequential([dense(2)]))


class OwnStep(keras.Model):
    def __init__(self, edit=list):
        super().__init__()
        self.inner, self.edit = dense(2), edit
        self(X[:1])

    def call(self, x):
        # Only tf-keras runs this through AutoGraph.
        return self.inner(x if IS_KERAS_3 or tf.reduce_sum(x * x) >= 0 else -x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
        gradients = self.edit(tape.gradient(loss, self.trainable_variables))
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        return {"loss": loss, "size": abs(loss)}


def test_a_train_step_of_the_scripts_own_is_taken_for_each_micro_batch():
    model = compiled(OwnStep(), hvd.DistributedOptimizer(keras.optimizers.SGD(0.125)), None, jit_compile=True)
    alone = compiled(OwnStep(), keras.optimizers.SGD(0.125), None)
    history = model.fit(batches_of(model, (X[:20], Y[:20]), shuffle=False), verbose=0).history
    np.testing.assert_allclose(history["loss"], plain_fit(alone, (X[:20], Y[:20]))["size"])
    assert_reaches(model.get_weights(), alone.get_weights())


def test_a_fit_that_cannot_be_right_is_refused():
    def refuses(words, model=None, wrap=hvd.DistributedOptimizer, loss="mse", **arguments):
        model = compiled(model or network(), wrap(keras.optimizers.SGD()), loss)
        with pytest.raises(ValueError, match=words):
            model.fit(batches_of(model), verbose=0, **arguments)

    refuses("no batch_size", batch_size=32)
    refuses("Give it epochs=2", epochs=2)
    refuses("with an hvd.DistributedOptimizer", wrap=lambda optimizer: optimizer)
    refuses("backward_passes", wrap=lambda each: hvd.DistributedOptimizer(each, backward_passes_per_step=2))
    refuses("reduction='sum'", loss=keras.losses.MeanSquaredError(reduction="sum"))
    refuses("number of ranks", callbacks=[hvd_keras.callbacks.LearningRateWarmupCallback(0.1)])
    refuses("not how many are left", epochs=1, callbacks=[hvd_keras.elastic.UpdateEpochStateCallback(None)])
    refuses("no SyncBatchNormalization", network(hvd.SyncBatchNormalization()))
    refuses("clips the gradients", OwnStep(lambda gradients: tf.clip_by_global_norm(gradients, 1)[0]))
