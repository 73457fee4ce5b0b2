"""`test_mxnet.py` runs these under horovodrun, in MXNet's own environment."""

import pickle

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
import pytest

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
BATCH = 4


def values(array):
    return array.asnumpy().tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "float16", "float32", "float64"])
def test_every_form_of_allreduce(dtype):
    array = mx.nd.array([[RANK + 1, 1]], dtype=dtype)
    assert values(hvd.allreduce(array, op=hvd.Max)) == [[SIZE, 1]]
    assert values(hvd.grouped_allreduce([array, array], op=hvd.Min, name="two")[1]) == [[1, 1]]
    assert hvd.allreduce_(array, op=hvd.Sum, postscale_factor=2, priority=3) is array
    assert values(array) == [[SIZE * (SIZE + 1), 2 * SIZE]] and array.dtype == np.dtype(dtype)
    assert values(hvd.grouped_allreduce_([array])[0]) == values(array)


def test_rows_are_gathered_broadcast_exchanged_and_scattered():
    own = mx.nd.full((RANK + 1, 2), RANK)
    gathered = [[rank] * 2 for rank in range(SIZE) for _ in range(rank + 1)]
    assert values(hvd.allgather(own)) == values(hvd.grouped_allgather([own])[0]) == gathered
    assert values(hvd.broadcast(own[0], 1)) == values(hvd.broadcast_(own[0], 1)) == values(own)[0] == [1, 1]
    ranks = mx.nd.arange(SIZE)
    assert values(hvd.alltoall(ranks)) == [RANK] * SIZE
    output, received = hvd.alltoall(mx.nd.array([RANK]), mx.nd.array([1] + [0] * (SIZE - 1), dtype="int32"))
    assert values(received) == [RANK == 0] * SIZE
    assert RANK > 0 or values(output) == values(ranks)
    assert values(hvd.reducescatter(ranks)) == values(hvd.grouped_reducescatter([ranks])[0]) == [RANK]
    assert hvd.allgather_object(hvd.broadcast_object({"from": RANK}, 1)) == [{"from": 1}] * SIZE


def test_fewer_rows_than_ranks_leave_some_an_empty_share():
    share = hvd.reducescatter(mx.nd.ones((1, 2)), op=hvd.Sum)
    with mx.np_shape():
        assert share.shape == (RANK == 0, 2)


def test_sparse_blocked_and_numpy_like_arrays_work():
    sparse = mx.nd.eye(1, SIZE, RANK).T.tostype("row_sparse")
    assert values(hvd.allreduce_(sparse, op=hvd.Sum)) == [[1]] * SIZE and sparse.stype == "row_sparse"
    ones = mx.nd.ones((16, 16, 3, 3))
    blocked = mx.nd.Convolution(ones, ones * (RANK + 1), no_bias=True, kernel=(3, 3), num_filter=16)
    assert set(hvd.allreduce_(blocked, op=hvd.Max).asnumpy().flat) == {144 * SIZE}
    gathered = hvd.allgather(mx.np.array([RANK == 0], dtype=bool))
    assert isinstance(gathered, mx.np.ndarray) and values(gathered) == [True] + [False] * (SIZE - 1)


def test_a_mismatch_names_the_tensor_and_the_ranks():
    with pytest.raises(
        mx.MXNetError, match=r'"odd": Mismatched tensor shapes: \[1\] on rank 0, \[2\] on rank 1'
    ):
        hvd.allreduce(mx.nd.ones(RANK + 1), name="odd")
    with pytest.raises(TypeError, match="NDArray"):
        hvd.allreduce([1])


def network(seed):
    """Its shapes are deferred."""
    mx.random.seed(seed)
    net = mx.gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Conv2D(16, 3, activation="tanh"), mx.gluon.nn.Dense(1))
    net.initialize(mx.init.Xavier())
    return net


def train(net, trainer, rows):
    for step in range(4):
        batch = mx.nd.array(np.random.default_rng(step).normal(size=(BATCH * SIZE, 2, 4, 4))[rows])
        with mx.autograd.record():
            loss = (net(batch) - 1).square()
        loss.backward()
        trainer.step(len(batch))
    return np.concatenate([each.data().asnumpy().ravel() for each in net.collect_params().values()])


OWN = slice(RANK * BATCH, (RANK + 1) * BATCH)
SGD = {"learning_rate": 0.01, "momentum": 0.9}


@pytest.mark.parametrize(
    "make, tolerance",
    [
        (lambda params: hvd.DistributedTrainer(params, "sgd", SGD, gradient_predivide_factor=4), 1e-6),
        (lambda params: hvd.DistributedTrainer(params, "sgd", SGD, hvd.Compression.fp16, num_groups=2), 1e-3),
        (lambda params: mx.gluon.Trainer(params, hvd.DistributedOptimizer(mx.optimizer.SGD(**SGD))), 1e-6),
    ],
)
def test_n_ranks_on_batch_b_reach_the_weights_of_one_process_on_batch_n_times_b(make, tolerance):
    net = network(RANK)
    hvd.broadcast_parameters(net.collect_params())
    together = train(net, make(net.collect_params()), OWN)
    net = network(0)
    alone = train(net, mx.gluon.Trainer(net.collect_params(), "sgd", SGD), slice(None))
    np.testing.assert_allclose(together, alone, atol=tolerance)


def test_the_optimizer_is_a_front_for_the_users_own():
    inner = mx.optimizer.Adam()
    optimizer = hvd.DistributedOptimizer(inner)
    optimizer.set_learning_rate(0.5)
    assert inner.learning_rate == optimizer.learning_rate == 0.5
    assert type(pickle.loads(pickle.dumps(optimizer))) is mx.optimizer.Adam


def test_a_forgotten_broadcast_raises_on_every_rank():
    net = network(RANK)
    with pytest.raises(mx.MXNetError, match=r"have different weights.*broadcast_parameters"):
        train(net, hvd.DistributedTrainer(net.collect_params(), "sgd"), OWN)


def descend(make, used_in_steps, clips=False):
    """Returns two weights, which start at 0 and have a gradient of `RANK + 1` when they are used."""
    heads = [mx.gluon.Parameter(name, shape=(1,), init=mx.init.Zero()) for name in "ab"]
    for head in heads:
        head.initialize()
    trainer = make(heads)
    for used in used_in_steps:
        with mx.autograd.record():
            loss = heads[used].data() * (RANK + 1)
        loss.backward()
        if clips:
            mx.gluon.utils.clip_global_norm([head.grad() for head in heads], 1.5)
        trainer.step(1, ignore_stale_grad=True)
    return [head.data().asscalar() for head in heads]


def test_a_head_that_some_ranks_used_gets_zeros_from_the_rest():
    weights = descend(
        lambda heads: hvd.DistributedTrainer(heads, "sgd", {"learning_rate": 1}), [0, RANK == 0]
    )
    np.testing.assert_allclose(weights, [-2 - 5 / 3, -1 / 3], 1e-6)


def test_clipping_sees_the_average():
    weights = descend(
        lambda heads: hvd.DistributedTrainer(heads, "sgd", {"learning_rate": 1}), [0], clips=True
    )
    np.testing.assert_allclose(weights, [-1.5, 0], 1e-6)


def test_a_trainer_takes_over_the_process_set_of_a_distributed_optimizer():
    pair = hvd.add_process_set([0, 1])
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), process_set=pair)
    weights = descend(lambda heads: hvd.DistributedTrainer(heads, optimizer), [0])
    assert weights == [-1.5 if pair.included() else -3, 0]
    hvd.remove_process_set(pair)
