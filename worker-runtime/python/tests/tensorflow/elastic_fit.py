"""Trains under `model.fit` while it changes its own job: a rank joins, and later one dies.

The rank that joins has built a frozen model with another optimizer, and must take the form of the first.
All ranks have the same batch, so the weights show how many updates were kept, whatever the size was.
"""

import os
import signal
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

EPOCHS, STEPS = 3, 6
X, Y = np.tile(np.float32([[1, 2]]), (STEPS, 1)), np.ones((STEPS, 1), "float32")


def build(optimizer, start):
    dense = tf.keras.layers.Dense(1, kernel_initializer=tf.keras.initializers.Constant(start))
    model = tf.keras.Sequential([tf.keras.Input([2]), dense])
    model.compile(optimizer=optimizer, loss="mse")
    return model


def await_joiner():
    """It is admitted at a check, which raises."""
    while hvd.size() == 1:
        state.check_host_updates()
        time.sleep(0.05)


class Script(tf.keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        print("epoch", state.epoch, "batch", state.batch, "of", hvd.size())
        if (state.epoch, state.batch) == (0, 2):
            await_joiner()
        if (state.epoch, state.batch) == (1, 2) and hvd.size() == 2 and hvd.rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)


hvd.init()
options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
model = build(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), **options), start=hvd.rank())
model.trainable = False
state = hvd.elastic.KerasState(model, epoch=0, batch=0, is_frozen=True)
# The same one on each entry, which the rank that joins must still meet.
broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)


@tf.function
def count_ranks():
    """Its kernel admits the rank that comes to join, and follows each change of size."""
    tf.print("counted", hvd.allreduce(1, op=hvd.Sum))


state.register_reset_callbacks([count_ranks])
count_ranks()


@hvd.elastic.run
def train(state):
    if hvd.rank() == 0:
        Path("new").write_text("localhost\n127.0.0.1")
        Path("new").replace("hosts")
    if state.is_frozen:
        model.trainable, state.is_frozen = True, False
        model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.Adam(0.01), **options), "mse")
    callbacks = [
        broadcast,
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        Script(),
    ]
    model.fit(X, Y, batch_size=1, initial_epoch=state.epoch, epochs=EPOCHS, callbacks=callbacks, verbose=0)


train(state)
alone = build(tf.keras.optimizers.Adam(0.01), start=0)
alone.fit(X, Y, batch_size=2, epochs=EPOCHS, verbose=0)
for actual, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
print("reached the weights of one process")
