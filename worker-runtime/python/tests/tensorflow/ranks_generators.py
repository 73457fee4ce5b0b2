"""What differs by rank in TensorFlow's states. Runs on two ranks, with Keras 3 and with tf-keras."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from exact import IS_KERAS_3, keras
from horovod.common._state import WholeState
from problem import RANK

PerRank = hvd.elastic.PerRank


class Position:
    def __init__(self, step):
        self.step = step

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def start(state):
    hvd.elastic.run(lambda state: None)(state)
    return state


def build(seed):
    tf.random.set_global_generator(tf.random.Generator.from_seed(seed))
    dropout = keras.layers.Dropout(0.5, seed=seed + 1, **({} if IS_KERAS_3 else {"force_generator": True}))
    model = keras.Sequential([keras.Input([64]), dropout])
    shared, own = (tf.random.Generator.from_seed(seed) for _ in range(2))
    values = {"shared": shared, "own": PerRank(own), "error": PerRank(tf.Variable(float(seed)))}
    state = hvd.elastic.TensorFlowKerasState(model, position=Position(seed), **values)
    forward = tf.function(lambda: model(tf.ones([1, 64]), training=True))

    def draw():
        generators = shared, own, tf.random.get_global_generator()
        drawn = [*(each.normal([]) for each in generators), forward(), state.error.assign_add(2)]
        return [np.asarray(each).tolist() for each in (*drawn, keras.random.normal([]) if IS_KERAS_3 else 0)]

    return state, draw


def test_generators_stay_with_their_rank_through_a_sync_a_rollback_and_a_checkpoint():
    state, draw = build(RANK)
    position = start(state).position
    first, second = hvd.allgather_object(draw())
    assert [ours == theirs for ours, theirs in zip(first[:5], second[:5], strict=True)] == [True] + [
        False
    ] * 4
    state.commit()
    expected, position.step = draw(), 9
    state.restore()
    assert draw() == expected and state.position is position and position.step == 0
    resumed, draw = build(5)
    WholeState(resumed).import_commit(WholeState(state).export_commit())
    start(resumed)
    assert draw() == expected and resumed.position.step == 0


def test_a_model_cannot_be_kept_for_each_rank():
    with pytest.raises(TypeError, match="Give PerRank its variables"):
        hvd.elastic.TensorFlowState([], head=PerRank(keras.layers.Dense(1)))
