"""Replicas of Keras models. Two ranks that differ stop, and of three the odd one is healed."""

import horovod.tensorflow as hvd_tf
import horovod.tensorflow.keras as hvd
import numpy
import pytest
import tensorflow as tf

hvd.init()
keras = tf.keras
INPUTS = numpy.random.default_rng(hvd.rank()).normal(size=(8, 3)).astype("float32")


def make_model():
    layers = [
        keras.layers.Dense(4, trainable=False, name="base"),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(2, name="head"),
    ]
    return keras.Sequential([keras.Input([3]), *layers])


def compiled_state():
    model = make_model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01, momentum=0.9)), "mse")
    return hvd.elastic.KerasState(model)


def fit(state, *callbacks):
    @hvd.elastic.run
    def train(state):
        commits = hvd.elastic.CommitStateCallback(state)
        state.model.fit(INPUTS, INPUTS[:, :2], epochs=3, verbose=0, callbacks=[*callbacks, commits])

    train(state)


def flip(variable):
    value = variable.numpy().copy()
    value.view("u4").flat[1] ^= 1
    variable.assign(value)


def is_alike(variables):
    return len({*hvd_tf.allgather_object(repr([each.numpy().tolist() for each in variables]))}) == 1


@pytest.mark.parametrize(("odd", "layer"), [(0, "head"), (1, "base")])
def test_the_lowest_bit_of_one_weight_is_found(odd, layer):
    state = compiled_state()

    def fault(epoch, logs):
        if (epoch, hvd.rank()) == (2, odd):
            flip(state.model.get_layer(layer).kernel)
            state.optimizer.momentums[0].assign_add(tf.ones(4))

    callback = keras.callbacks.LambdaCallback(on_epoch_end=fault)
    if hvd.size() == 2:
        with pytest.raises(hvd_tf.HorovodInternalError, match=f'rank 1 .*one element of ".*{layer}/kernel'):
            fit(state, callback)
    else:
        fit(state, callback)
        assert is_alike([state.model.get_layer(layer).kernel, *state.optimizer.momentums])
        assert not is_alike([state.model.layers[1].moving_mean])


def test_a_callback_on_each_ranks_own_loss_stops_with_what_to_write():
    def own_loss(epoch, logs):
        logs["loss"] = 10.0 - min(epoch, hvd.rank())

    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1)
    with pytest.raises(
        hvd_tf.HorovodInternalError, match=r'learning_rate" is .*stops.*MetricAverageCallback'
    ):
        fit(compiled_state(), keras.callbacks.LambdaCallback(on_epoch_end=own_loss), plateau)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_tape_makes_replicas_of_all_but_its_local_layers(is_flipped):
    model, optimizer = make_model(), keras.optimizers.SGD(0.01)
    head, gamma = model.get_layer("head"), model.layers[1].gamma

    @hvd_tf.elastic.run
    def train(state):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(INPUTS, training=True) ** 3)
        tape = hvd_tf.PartialDistributedGradientTape(tape, local_layers=head)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        if is_flipped and hvd.rank() == hvd.size() - 1:
            flip(gamma)
        state.commit()

    state = hvd_tf.elastic.TensorFlowState(model.weights)
    if is_flipped and hvd.size() == 2:
        with pytest.raises(hvd_tf.HorovodInternalError, match=r'one element of ".*gamma'):
            train(state)
    else:
        train(state)
        assert is_alike([gamma]) and not is_alike([head.kernel])


def test_the_variables_of_a_v1_graph_are_compared():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(tf.ones(3), name="weight")
        optimizer = hvd_tf.DistributedOptimizer(v1.train.MomentumOptimizer(0.1, 0.9))
        step = optimizer.minimize(tf.reduce_sum(weight * INPUTS))
        session.run(v1.global_variables_initializer())

        @hvd_tf.elastic.run
        def train(state):
            session.run(step)
            value = session.run(weight).copy()
            value.view("u4")[1] ^= hvd.rank() == 1
            session.run(weight.assign(value))
            state.commit()

        if hvd.size() == 2:
            with pytest.raises(hvd_tf.HorovodInternalError, match='one element of "weight:0"'):
                train(hvd_tf.elastic.TensorFlowState())
        else:
            train(hvd_tf.elastic.TensorFlowState())
            assert len({*hvd_tf.allgather_object(session.run(weight).tobytes())}) == 1
