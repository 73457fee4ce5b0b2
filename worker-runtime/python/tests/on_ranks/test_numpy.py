import functools

import horovod.numpy as hvd
import numpy as np
import pytest


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2), (50_000,)])
def test_allreduce_matches_numpy(dtype, shape):
    inputs = [np.random.default_rng(rank).integers(1, 4, shape).astype(dtype) for rank in range(hvd.size())]
    for op, expected in [(hvd.Sum, np.sum), (hvd.Min, np.min), (hvd.Max, np.max), (hvd.Product, np.prod)]:
        result = hvd.allreduce(inputs[hvd.rank()], op=op)
        np.testing.assert_array_equal(result, expected(inputs, axis=0).astype(dtype), strict=True)


def test_lists_numbers_and_read_only_arrays_are_taken_and_left_alone():
    frozen = np.broadcast_to(np.float32(1), (2,))
    assert hvd.allreduce(float(hvd.rank()), op=hvd.Max) == hvd.size() - 1
    assert hvd.allreduce(frozen, op=hvd.Sum, compression=hvd.Compression.fp16).dtype == np.float32
    assert hvd.allgather([hvd.rank() == 0]).tolist() == [True] + [False] * (hvd.size() - 1)
    assert hvd.allgather(frozen).tolist() == [1] * 2 * hvd.size()
    with pytest.raises(ValueError, match="read-only"):
        hvd.allreduce_(frozen)


def test_in_place_forms_work_on_a_strided_view():
    array = np.full((2, 4), hvd.rank() + 1.0)
    assert hvd.synchronize(hvd.broadcast_async_(array[:, 0], 0)).base is array
    hvd.grouped_allreduce_([array[:, 1]], op=hvd.Max)
    assert array[1].tolist() == [1, hvd.size(), hvd.rank() + 1, hvd.rank() + 1]


def test_rows_are_scattered_and_exchanged():
    ranks = np.arange(hvd.size())
    assert hvd.reducescatter(ranks, op=hvd.Sum).tolist() == [hvd.rank() * hvd.size()]
    output, received = hvd.alltoall(np.repeat(hvd.rank(), ranks.sum()), ranks)
    assert output.tolist() == np.repeat(ranks, hvd.rank()).tolist()
    assert received.dtype == np.int32 and received.tolist() == [hvd.rank()] * hvd.size()


@pytest.mark.parametrize("array", [np.ones(1, complex), np.array(["a"]), np.array([{}]), np.ones(1, ">f4")])
def test_other_types_are_refused(array):
    with pytest.raises(ValueError, match="not supported"):
        hvd.allreduce(array)


def test_n_ranks_on_batch_b_reach_the_weights_of_one_process_on_batch_n_times_b():
    features = np.random.default_rng(0).normal(size=(4 * hvd.size(), 3))
    state, alone = hvd.elastic.NumpyState(weights=np.full(3, 1.0 + hvd.rank())), np.ones(3)

    def gradient(weights, batch):
        return batch.T @ (batch @ weights - 1) / len(batch)

    @hvd.elastic.run
    def train(state):
        for _ in range(5):
            state.weights -= 0.1 * hvd.allreduce(gradient(state.weights, features[hvd.rank() :: hvd.size()]))
            state.commit()

    train(state)
    for _ in range(5):
        alone -= 0.1 * gradient(alone, features)
    np.testing.assert_allclose(state.weights, alone)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float64"])
def test_tensors_too_large_for_a_round_are_gathered_scattered_and_broadcast(dtype):
    def of(rank, rows):
        return np.random.default_rng(rank).integers(0, 9, (rows, 10_000)).astype(dtype)

    ranks, me = range(hvd.size()), hvd.rank()
    equal = functools.partial(np.testing.assert_array_equal, strict=True)
    equal(hvd.allgather(of(me, 4 * me)), np.concatenate([of(rank, 4 * rank) for rank in ranks]))
    equal(hvd.broadcast(of(me, 4), 1), of(1, 4))
    total = sum(of(rank, 7) for rank in ranks) * 2
    equal(hvd.reducescatter(of(me, 7), op=hvd.Sum, postscale_factor=2), np.array_split(total, hvd.size())[me])
    output, _ = hvd.alltoall(of(me, 9), list(ranks))
    equal(output, np.concatenate([of(rank, 9)[sum(range(me)) :][:me] for rank in ranks]))


@pytest.mark.parametrize("dtype", [complex, "uint64", ">f4", "datetime64[s]", "U3"])
def test_any_type_can_be_broadcast(dtype):
    values = [np.arange(rank, rank + 4).astype(dtype).reshape(2, 2) for rank in range(hvd.size())]
    assert (hvd.broadcast(values[hvd.rank()], 1) == values[1]).all()
