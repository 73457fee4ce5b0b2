"""One rank of one contender on TensorFlow, which trains a Keras model in a graph."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import keras
import numpy
import tensorflow as tf

from bench.serving import Call, keep_freed_memory, serve

BATCH, INPUTS, WIDTH, LAYERS = 32, 784, 512, 12
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Alone:
    """The same step with no communication. The ranks meet through Roundel only between turns."""

    has_peers = False

    def __init__(self) -> None:
        import horovod.tensorflow.keras as hvd

        hvd.init()
        self.hvd, self.strategy = hvd, tf.distribute.get_strategy()

    def distribute(self, optimizer: Any) -> Any:
        return optimizer

    def sum(self, number: float) -> float:
        return float(self.hvd.allreduce(tf.constant(number, tf.float64), op=self.hvd.Sum))


class Roundel(Alone):
    has_peers = True

    def distribute(self, optimizer: Any) -> Any:
        return self.hvd.DistributedOptimizer(optimizer)


class MultiWorker(Alone):
    has_peers = True

    def __init__(self) -> None:
        workers = [f"127.0.0.1:{int(os.environ['MASTER_PORT']) + rank}" for rank in range(SIZE)]
        task = {"type": "worker", "index": RANK}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def sum(self, number: float) -> float:
        return float(
            self.strategy.reduce("SUM", self.strategy.run(lambda: tf.constant(number, tf.float64)), None)
        )


def checked_step(library: Alone) -> Call:
    keep_freed_memory()
    keras.utils.set_random_seed(0)
    with library.strategy.scope():
        hidden = [keras.layers.Dense(WIDTH, activation="tanh") for _ in range(LAYERS)]
        model = keras.Sequential([keras.Input([INPUTS]), *hidden, keras.layers.Dense(10)])
        optimizer = library.distribute(keras.optimizers.SGD(1e-3))
        optimizer.build(model.trainable_variables)
    inputs = tf.constant(numpy.random.default_rng(RANK).normal(size=(BATCH, INPUTS)), tf.float32)

    def on_replica(inputs: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True) - 1))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    step = tf.function(lambda inputs: library.strategy.run(on_replica, [inputs]))
    step(inputs)
    weight = float(model.get_weights()[-1].sum())
    if (library.sum(weight) == weight * SIZE) != library.has_peers:
        raise SystemExit("the ranks' weights must be equal if and only if their gradients are reduced")
    return lambda: step(inputs)


def main(name: str, folder: Path) -> None:
    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    library: Alone = globals()[name]()
    serve(folder, lambda _: checked_step(library), lambda: library.sum(0))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
