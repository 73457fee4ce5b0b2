"""Trains a float64 model with dropout, clipping and a schedule on `GlobalBatches`, and saves its weights.

With `stormy`, it changes its own job: two ranks join, rank 0 dies between two commits, and at last the job
fails. Each process has other seeds of its own, and the callbacks remember earlier epochs.
"""

import os
import signal
import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

keras = tf.keras
style, weather = sys.argv[1:]
keras.backend.set_floatx("float64")
keras.mixed_precision.set_global_policy("float64")
_random = np.random.default_rng(0)
X, Y = _random.normal(size=(43, 3)), _random.normal(size=(43, 2))


class Shards:
    shard_lengths = (10, 20, 13)

    def read_shard(self, shard, start):
        first = sum(self.shard_lengths[:shard])
        for index in range(first + start, first + self.shard_lengths[shard]):
            yield X[index] + np.random.normal(size=3) / 10, Y[index]


class Noise(keras.layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x), stddev=0.1, dtype=x.dtype)


def dense(units, **options):
    return keras.layers.Dense(
        units, kernel_initializer=keras.initializers.RandomNormal(seed=units), **options
    )


def disturb():
    """It comes before the step's commit."""
    print("step", batches.steps_done, "of", hvd.size())
    if weather == "stormy" and batches.steps_done == 2 and hvd.size() == 1:
        Path("new").write_text("localhost\n127.0.0.2:2")
        Path("new").replace("hosts")
        while True:
            state.check_host_updates()
            time.sleep(0.05)
    if batches.steps_done == 8 and hvd.size() == 3 and hvd.rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if batches.steps_done == 13 and hvd.size() == 2:
        raise RuntimeError("The storm is over.")


hvd.init()
model = keras.Sequential(
    [keras.Input([3]), dense(8, activation="tanh"), keras.layers.Dropout(0.3), Noise(), dense(2)]
)
rate = 0.0625 if style == "fit" else keras.optimizers.schedules.CosineDecay(0.0625, 20)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(rate, global_clipnorm=0.1))
model.compile(optimizer, "mse", metrics=["mae"])
data, workers = ((X, Y), 0) if style == "fit" else (Shards(), 1)
batches = hvd.elastic.GlobalBatches(
    data, model, batch_size=10, micro_batch_size=3, epochs=3, num_workers=workers
)
state = hvd.elastic.KerasState(model, batches=batches)


@hvd.elastic.run
def fit(state):
    callbacks = [
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
        keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=9),
        keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: disturb()),
    ]
    return model.fit(batches, callbacks=callbacks, verbose=2).history["mae"]


@tf.function
def passes(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
    return tape.gradient(loss, model.trainable_variables)


@hvd.elastic.run
def tape(state):
    for step in batches:
        for x, y in step:
            step.add(passes(x, y))
        optimizer.apply_gradients(zip(step.gradients(), model.trainable_variables, strict=True))
        disturb()
        if step.number % 2:
            state.commit()
    return []


history = {"fit": fit, "tape": tape}[style](state)
if hvd.rank() == 0:
    np.save(weather, np.concatenate([history, *(each.ravel() for each in model.get_weights())]))
