"""Tapes and v1 optimizers. Runs on two ranks."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from problem import OWN, RANK, SIZE, START, STEPS, assert_equal_on_all_ranks, assert_reaches, descend

v1 = tf.compat.v1
in_both_modes = pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "function"])


def error(weights, x, y):
    return tf.reduce_mean(tf.square(x @ weights - y))


@in_both_modes
@pytest.mark.parametrize(
    "options, rate",
    [({}, 0.1), ({"op": hvd.Sum, "groups": 3}, 0.1 / SIZE), ({"gradient_predivide_factor": 4.0}, 0.1)],
)
def test_a_tape_reaches_the_weights_of_one_process(wrap, options, rate, step_counter):
    weights, unused = tf.Variable(START + RANK), tf.Variable(0.0)
    hvd.broadcast_variables([weights], 0)

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = error(weights, x, y)
        nothing, gradient = hvd.DistributedGradientTape(tape, **options).gradient(loss, [unused, weights])
        assert nothing is None
        weights.assign_sub(rate * gradient)

    for x, y in zip(*OWN, strict=True):
        step(x, y)
    assert_reaches([weights], [descend()])
    assert step_counter.step == STEPS


@in_both_modes
@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_local_and_grouped_gradients(wrap, as_dense):
    table, local, first, second = tf.Variable(tf.ones([3, 1])), *map(tf.Variable, (1.0, 1.0, 1.0))

    @wrap
    def gradients():
        options = {
            "sparse_as_dense": as_dense,
            "groups": [[second, first]],
            "compression": hvd.Compression.fp16,
        }
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            loss = (RANK + 1) * (tf.gather(table, [RANK]) + local + first + 2 * second)
        tape.register_local_source(local)
        own, shared = tape.get_local_and_global_gradients(loss, [table, local, first, second])
        assert isinstance(shared[0][1], tf.IndexedSlices) != as_dense and own[0][0] is local
        return [tf.convert_to_tensor(gradient) for _, gradient in own + shared]

    assert [each.numpy().tolist() for each in gradients()] == [(RANK + 1) / 2, [[0.5], [1], [0]], 1.5, 3]


def test_a_rank_outside_the_set_keeps_its_gradient():
    only, weight = hvd.add_process_set([1]), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = weight * (RANK + 1)
    assert hvd.DistributedGradientTape(tape, process_set=only).gradient(loss, weight) == RANK + 1
    hvd.remove_process_set(only)


def test_ranks_that_use_different_heads():
    heads, table = (
        [tf.Variable(1.0, name=f"head_{index}") for index in range(2)],
        tf.Variable(tf.ones([2, 1])),
    )

    def gradients(branch):
        with tf.GradientTape() as tape:
            loss = branch(lambda: heads[0] * 2, lambda: heads[1] * 4 + tf.gather(table, [0])[0, 0])
        return [
            *map(
                tf.convert_to_tensor,
                hvd.DistributedGradientTape(tape, sparse_as_dense=not tf.executing_eagerly()).gradient(
                    loss, [*heads, table]
                ),
            )
        ]

    def in_python(*branches):
        return branches[RANK]()

    def in_graph(*branches):
        return tf.cond(hvd.rank_op() == 0, *branches)

    for results in gradients(in_python), tf.function(gradients)(in_graph):
        assert [each.numpy().tolist() for each in results] == [1, 2, [[0.5], [0]]]

    @tf.function
    def traced_differently():
        with tf.GradientTape() as tape:
            loss = heads[RANK] * 2
        return hvd.DistributedGradientTape(tape).gradient(loss, heads)

    with pytest.raises(
        tf.errors.OpError, match='head_0:0" has no gradient on rank 1 and a dense gradient on rank 0'
    ):
        traced_differently()


@in_both_modes
def test_uneven_data_ends_with_join(wrap):
    weight = tf.Variable(0.0)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = weight * 2
        return hvd.DistributedGradientTape(tape).gradient(loss, weight)

    for _ in range(2):
        assert [step() for _ in range(1 + 3 * RANK)] == [2, 1, 1, 1][: 1 + 3 * RANK]
        assert hvd.join() == 1


def train_in_session(
    optimizer, resource=True, minimize=lambda optimizer, *arguments: optimizer.minimize(*arguments)
):
    with tf.Graph().as_default():
        weights = v1.Variable(START + RANK, use_resource=resource)
        x, y = v1.placeholder(tf.float32), v1.placeholder(tf.float32)
        steps = v1.train.get_or_create_global_step()
        train = minimize(optimizer(), error(weights, x, y), steps)
        with v1.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as session:
            for batch in zip(*OWN, strict=True):
                session.run(train, dict(zip((x, y), batch, strict=True)))
            assert session.run(steps) == STEPS
            return session.run(weights)


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_v1_optimizer_reaches_the_weights_of_one_process(passes, resource, request):
    if not resource:
        v1.disable_control_flow_v2()
        request.addfinalizer(v1.enable_control_flow_v2)

    def optimizer():
        plain = v1.train.MomentumOptimizer(0.1, 0.0)
        return hvd.DistributedOptimizer(
            plain, backward_passes_per_step=passes, average_aggregated_gradients=True
        )

    assert_reaches([train_in_session(optimizer, resource)], [descend(passes)])


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("computes", [False, True])
def test_a_v1_optimizer_sums_edited_gradients_once(computes, passes):
    def optimizer():
        plain = v1.train.GradientDescentOptimizer(0.2 / SIZE / passes)
        return hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=passes)

    def minimize(optimizer, loss, steps):
        (weights,) = v1.trainable_variables()
        gradient = optimizer.compute_gradients(loss)[0][0] if computes else tf.gradients(loss, weights)[0]
        return optimizer.apply_gradients([(gradient / 2, weights)], steps)

    assert_reaches([train_in_session(optimizer, minimize=minimize)], [descend(passes)])


def test_adasum_combines_the_ranks_steps():
    def optimizer():
        return hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1), op=hvd.Adasum)

    expected = START
    for x, y in zip(*OWN, strict=True):
        a, b = hvd.allgather_object(-0.2 * x.T @ (x @ expected - y) / y.size)
        expected = expected + sum(each * (1 - np.vdot(a, b) / 2 / np.vdot(each, each)) for each in (a, b))
    assert_reaches([train_in_session(optimizer)], [expected])


@pytest.mark.parametrize("is_v1", [False, True])
def test_a_state_saves_restores_and_syncs(is_v1):
    def check(read, add, **arguments):
        state = hvd.elastic.TensorFlowState(**arguments, batch=RANK)
        state.sync()
        state.restore()
        assert_equal_on_all_ranks([read(), state.batch])
        state.commit()
        for _ in range(2):
            add()
            state.batch += 1
            state.restore()
            assert_allclose(read(), START)
            assert state.batch == 0

    if not is_v1:
        weights = tf.Variable(START + RANK)
        return check(weights.numpy, lambda: weights.assign_add(START), variables=[weights])
    with tf.Graph().as_default() as graph, v1.Session() as session:
        weights = v1.Variable(START + RANK)
        add = weights.assign_add(START)
        session.run(weights.initializer)
        graph.finalize()
        check(lambda: session.run(weights), lambda: session.run(add))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 0},
        {"op": hvd.Sum, "gradient_predivide_factor": 2},
        {"backward_passes_per_step": 0},
        {"backward_passes_per_step": 2},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=[*options][-1]):
        hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1), **options)
