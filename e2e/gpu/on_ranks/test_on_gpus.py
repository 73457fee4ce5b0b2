"""Every collective on the doubles. Any race, early free or disorder ends the process."""

import os
import random

import horovod.dlpack as hvd
import numpy as np
import pytest
from framework_double import STREAM, SUM, Array, driver, start
from horovod._roundel import DataType, GpuStream, Operation, TensorRef
from horovod.common._basics import engine
from horovod.common.process_sets import remove_process_set

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
THROUGH_NCCL = "GPU" not in os.environ
DTYPES = ["uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def values(rank, shape, dtype="float32"):
    """Multiples of 12, so that averages and halves are exact and no order of a sum can matter."""
    numbers = np.random.default_rng(rank).integers(0 if dtype[0] == "u" else -2, 3, shape)
    if dtype == "bfloat16":
        return (np.array(12 * numbers, "float32").view("uint32") >> 16).astype("uint16")
    return np.array(12 * numbers + (rank == 0 and "int" in dtype)).astype(dtype)


def on_both(shape, dtype):
    return [Array(values(RANK, shape, dtype), on_gpu, dtype == "bfloat16") for on_gpu in (True, False)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_give_what_the_cpu_gives(dtype):
    scalings = [(1, 1), (0.5, 3)]
    cases = [(op, *scales) for op in (hvd.Average, hvd.Sum, hvd.Min, hvd.Max) for scales in scalings]
    for op, prescale, postscale in [*cases, (hvd.Product, 1, 1)]:
        how = {"op": op, "prescale_factor": prescale, "postscale_factor": postscale}
        gpu, cpu = (hvd.allreduce_(each, **how) for each in on_both((5, 3), dtype))
        np.testing.assert_array_equal(gpu.read(), cpu.read(), str(how))
    for rows in (SIZE - 1, 2 * SIZE, 2 * SIZE + 1):
        gpu, cpu = on_both((rows, 3), dtype)
        shares = [hvd.reducescatter_(each, prescale_factor=2) for each in (gpu, cpu)]
        assert shares[0] == shares[1]
        np.testing.assert_array_equal(gpu.read()[shares[0]], cpu.read()[shares[0]])


@pytest.mark.parametrize("shape", [(), (0, 2), (1,), (100_003,)])
def test_a_sum_is_right_in_any_shape(shape):
    result = hvd.allreduce_(Array(values(RANK, shape), slow_by=5 * RANK), op=hvd.Sum)
    np.testing.assert_array_equal(result.read(), sum(values(rank, shape) for rank in range(SIZE)))


def test_an_average_of_float16_does_not_overflow():
    assert hvd.allreduce_(Array(np.float16([49152]))).read() == 49152


def test_an_average_of_bfloat16_has_no_bias():
    def widen(bits):
        return (bits.astype("uint32") << 16).view("float32")

    inputs = [np.random.default_rng(rank).integers(0x3F80, 0x4080, 20_000, "uint16") for rank in range(SIZE)]
    result = hvd.allreduce_(Array(inputs[RANK], bfloat16=True)).read()
    assert widen(result).mean() == pytest.approx(widen(np.array(inputs)).mean(), rel=5e-4)


def test_removing_a_set_frees_its_communicator_after_its_last_collective():
    def count_when_idle():
        hvd.allreduce_(Array([0.0]))
        return driver.count("communicators")

    before, some, array = count_when_idle(), hvd.add_process_set(range(1, SIZE)), Array([1], slow_by=50)
    if some.included():
        start(array, process_set_id=some.process_set_id)
    engine().barrier(0)
    remove_process_set(some)
    assert count_when_idle() == before
    assert array.read() == (SIZE - 1 if RANK else 1)


def test_booleans_mean_any_and_all():
    for op, expected in [
        (hvd.Sum, [1, 1, 0]),
        (hvd.Max, [1, 1, 0]),
        (hvd.Min, [1, 0, 0]),
        (hvd.Product, [1, 0, 0]),
    ]:
        assert (
            hvd.allreduce_(Array([True, RANK == 0, False]), op=op).read().view("uint8").tolist() == expected
        )


def test_a_group_of_mixed_types_is_reduced_whole():
    kinds = [((7,), "int16"), ((), "float64"), ((0,), "int32"), ((9, 2), "float16")]
    group = hvd.grouped_allreduce_([Array(values(RANK, *kind)) for kind in kinds], op=hvd.Sum)
    for result, kind in zip(group, kinds, strict=True):
        np.testing.assert_array_equal(result.read(), sum(values(rank, *kind) for rank in range(SIZE)))


@pytest.mark.parametrize("on_gpu", [True, False])
def test_rows_are_moved_whether_even_ragged_or_absent(on_gpu):
    for rows in (lambda rank: 2, lambda rank: 3 * rank, lambda rank: 0):
        mine = Array(values(RANK, (rows(RANK), 3), "int16"), on_gpu)
        everyone = np.concatenate([values(rank, (rows(rank), 3), "int16") for rank in range(SIZE)])
        np.testing.assert_array_equal(hvd.allgather(mine, mine.empty).read(), everyone)
    for root in range(SIZE):
        np.testing.assert_array_equal(
            hvd.broadcast_(Array(values(RANK, 5), on_gpu), root).read(), values(root, 5)
        )

    def block(source, target):
        return np.full(((source + 2 * target) % 3, 2), 10 * source + target)

    outgoing = Array(np.concatenate([*(block(RANK, target) for target in range(SIZE)), [[-1, -1]]]), on_gpu)
    result, counts = hvd.alltoall(
        outgoing, outgoing.empty, [len(block(RANK, target)) for target in range(SIZE)]
    )
    np.testing.assert_array_equal(
        result.read(), np.concatenate([block(source, RANK) for source in range(SIZE)])
    )
    assert counts == [len(block(source, RANK)) for source in range(SIZE)]

    whole = Array(values(RANK, (2 * SIZE + 1, 2)), on_gpu)
    share = hvd.reducescatter_(whole, op=hvd.Sum)
    assert share == (slice(0, 3) if RANK == 0 else slice(2 * RANK + 1, 2 * RANK + 3))
    np.testing.assert_array_equal(
        whole.read()[share], sum(values(rank, (2 * SIZE + 1, 2)) for rank in range(SIZE))[share]
    )


def test_overlapping_sets_in_any_order_on_a_busy_stream():
    pairs = [[rank, rank + 1] for rank in range(SIZE - 1)] if SIZE > 2 else [[1]]
    sets = [hvd.global_process_set, *map(hvd.add_process_set, pairs)]
    for turn in range(5):
        calls = [(each, index) for each in sets for index in range(4) if each.included()]
        random.Random(SIZE * turn + RANK).shuffle(calls)
        started = []
        for each, index in calls:
            array = Array(np.full(50, RANK + index), slow_by=index)
            work = start(array, name=str(index), process_set_id=each.process_set_id)
            started.append((work, array, sum(rank + index for rank in each.ranks)))
        for work, array, expected in started:
            work.wait(GpuStream(driver.ordinal, STREAM))
            assert set(array.read()) == {expected}


def test_memory_that_the_script_has_dropped_lives_until_the_gpu_is_done():
    hvd.allreduce_(Array([0.0]))
    before = driver.count("allocations")
    for _ in range(10):
        start(Array(np.ones(9), slow_by=10))
    start(Array(np.ones(9)), Operation.allgather())
    hvd.allreduce_(Array([0.0]))
    engine().synchronize()
    assert driver.count("allocations") <= before + 1


def test_nccl_is_used_with_no_copy_to_the_host_and_in_two_levels_if_asked():
    names = ["a copy to the host", "NCCL groups", "reduce-scatters"]
    before = [driver.count(name) for name in names]
    hvd.allreduce_(Array(np.ones(1001)))
    hierarchical = [0, 4, 1] if "HOROVOD_HIERARCHICAL_ALLREDUCE" in os.environ else [0, 1, 0]
    changes = [driver.count(name) - count for name, count in zip(names, before, strict=True)]
    assert changes == (hierarchical if THROUGH_NCCL else [1, 0, 0])


def test_mistakes_are_named_and_do_no_harm():
    with pytest.raises(
        hvd.HorovodInternalError, match="CPU/GPU device selection: GPU on rank 0, CPU on rank"
    ):
        hvd.allreduce_(Array([1.0], on_gpu=RANK == 0))
    with pytest.raises(ValueError, match="Use one GPU in each process"):
        engine().run(SUM, [TensorRef(None, 1, DataType.Uint8, [1], GpuStream(driver.ordinal + 1, 0))])
    with pytest.raises(ValueError, match="must be contiguous"):
        hvd.allreduce_(np.ones((2, 3)).T)
    with pytest.raises(ValueError, match="Pass splits"):
        hvd.alltoall(Array(np.ones(SIZE + 1)), Array)
    assert hvd.allreduce_(Array([1.0]), op=hvd.Sum).read() == SIZE
