"""Each call of torch.distributed, beside gloo's in the same processes."""

import gc
import json
import os
import threading
import weakref
from datetime import timedelta

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.usefixtures("gloo")

RANK, SIZE = int(os.environ["RANK"]), 3
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def values(*shape, dtype=torch.float32, seed=0, rank=RANK):
    """Small whole numbers, so that no order of summing rounds them."""
    generator = torch.Generator().manual_seed(seed * SIZE + rank)
    return torch.randint(2 if dtype is torch.bool else 5, shape, generator=generator).to(dtype)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "op, dtypes",
    [
        *((op, [torch.bool, *INTEGERS, *FLOATS]) for op in ["SUM", "PRODUCT", "MIN", "MAX"]),
        *((op, [torch.bool, *INTEGERS]) for op in ["BAND", "BOR", "BXOR"]),
        ("SUM", [torch.complex64, torch.complex128]),
        ("AVG", FLOATS),
    ],
)
def test_reductions(gloo, op, dtypes):
    def reduce(group, dtype, length):
        everywhere, at_root, part = values(length, dtype=dtype), values(length, dtype=dtype), torch.empty(0)
        dist.all_reduce(everywhere, getattr(ReduceOp, op), group)
        dist.reduce(at_root, 1, getattr(ReduceOp, op), group)
        if not dtype.is_complex:
            part = torch.empty(length // SIZE, dtype=dtype)
            dist.reduce_scatter_single(part, values(length, dtype=dtype), getattr(ReduceOp, op), group)
        results = everywhere, at_root if RANK == 1 else None, part
        # gloo leaves bytes above 1 in a sum of booleans.
        return [
            each.view(torch.uint8) != 0 if dtype is torch.bool and each is not None else each
            for each in results
        ]

    for dtype in dtypes:
        for length in [6, 30_000]:
            torch.testing.assert_close(reduce(None, dtype, length), reduce(gloo, dtype, length))


def all_reduce(group, make, empty, **options):
    return (tensor := make(4, 6)), dist.all_reduce(tensor, group=group, **options)


def broadcast(group, make, empty, **options):
    return (tensor := make(4, 6)), dist.broadcast(tensor, 2, group, **options)


def all_gather(group, make, empty, **options):
    return (outputs := [empty(4, 6) for _ in range(SIZE)]), dist.all_gather(
        outputs, make(4, 6), group, **options
    )


def all_gather_single(group, make, empty, **options):
    return (output := empty(12, 6)), dist.all_gather_single(output, make(4, 6), group, **options)


def reduce_scatter(group, make, empty, **options):
    output, inputs = empty(4, 6), [make(4, 6, seed=seed) for seed in range(SIZE)]
    return (output, inputs), dist.reduce_scatter(output, inputs, group=group, **options)


def reduce_scatter_single(group, make, empty, **options):
    output, source = empty(4, 6), make(12, 6)
    return (output, source), dist.reduce_scatter_single(output, source, group=group, **options)


def gather(group, make, empty, **options):
    outputs = [empty(4, 6) for _ in range(SIZE)] if RANK == 1 else None
    return outputs, dist.gather(make(4, 6), outputs, 1, group, **options)


def scatter(group, make, empty, **options):
    inputs = [make(4, 6, seed=seed) for seed in range(SIZE)] if RANK == 2 else None
    return (output := empty(4, 6)), dist.scatter(output, inputs, 2, group, **options)


def all_to_all_single(group, make, empty, **options):
    return (output := empty(6, 4)), dist.all_to_all_single(output, make(6, 4), group=group, **options)


def uneven_all_to_all_single(group, make, empty, **options):
    rows = [RANK + peer for peer in range(SIZE)]
    output = empty(sum(rows), 4)
    return output, dist.all_to_all_single(output, make(sum(rows), 4), rows, rows, group, **options)


def all_to_all(group, make, empty, **options):
    outputs, inputs = [empty(4, 6) for _ in range(SIZE)], [make(4, 6, seed=seed) for seed in range(SIZE)]
    return outputs, dist.all_to_all(outputs, inputs, group, **options)


@pytest.mark.parametrize(
    "call",
    [
        *(all_reduce, broadcast, all_gather, all_gather_single, reduce_scatter, reduce_scatter_single),
        *(gather, scatter, all_to_all_single, uneven_all_to_all_single, all_to_all),
    ],
)
def test_a_collective_gives_gloos_result_however_it_is_awaited_and_laid_out(gloo, call):
    def strided(*shape, **options):
        return values(*shape, **options).T.contiguous().T

    expected, _ = call(gloo, values, torch.empty)
    for make, empty in [(values, torch.empty), (strided, lambda *shape: torch.empty(shape[::-1]).T)]:
        assert_equal(call(None, make, empty)[0], expected)
        for finish in [
            lambda work: work.wait(),
            lambda work: work.get_future().wait(),
            lambda _: dist.barrier(),
        ]:
            with torch.inference_mode():
                result, work = call(None, make, empty, async_op=True)
            finish(work)
            assert_equal(result, expected)
            assert work.is_completed()


def test_odd_tensors():
    for dtype in [torch.uint32, torch.float8_e4m3fn, torch.complex64]:
        tensor, gathered = values(5, dtype=dtype), torch.empty(15, dtype=dtype)
        dist.all_gather_single(gathered, tensor)
        dist.broadcast(tensor, 1)
        expected = torch.cat([values(5, dtype=dtype, rank=rank).view(torch.uint8) for rank in range(SIZE)])
        assert_equal(gathered.view(torch.uint8), expected)
        assert_equal(tensor.view(torch.uint8), expected.chunk(SIZE)[1])
    scalar, parameter = torch.tensor(2.0), torch.nn.Parameter(torch.ones(2, 3).T)
    for tensor in [scalar, parameter, torch.empty(0, 2)]:
        dist.all_reduce(tensor)
    dist.all_gather_single(torch.empty(0), torch.empty(0))
    assert scalar == 6 and parameter.eq(3).all()
    dist.all_reduce(scalar, ReduceOp.PREMUL_SUM(0.25))
    assert scalar == 4.5


def test_parts_of_different_sizes_and_a_gather_from_within_the_output():
    outputs = [torch.empty(rank) for rank in range(SIZE)]
    dist.all_gather(outputs, torch.full([RANK], float(RANK)))
    assert [each.tolist() for each in outputs] == [[], [1], [2, 2]]
    dist.reduce_scatter(part := torch.empty(RANK), outputs)
    assert part.tolist() == [3 * RANK] * RANK
    whole = values(SIZE, 20_000)
    dist.all_gather_single(whole, whole[RANK])
    assert_equal(whole, torch.stack([values(SIZE, 20_000, rank=rank)[rank] for rank in range(SIZE)]))


def test_a_sparse_sum(gloo):
    ours, theirs = (values(6, 2).mul(RANK).to_sparse(1) for _ in range(2))
    dist.all_reduce(ours)
    dist.all_reduce(theirs, group=gloo)
    assert_equal(ours.to_dense(), theirs.to_dense())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_and_functional_forms(gloo):
    def run(group):
        summed = [values(3), values(4, seed=1)]
        dist.all_reduce_coalesced(summed, group=group)
        lists = [[torch.empty(3), torch.empty(4)] for _ in range(SIZE)]
        dist.all_gather_coalesced(lists, [values(3), values(4, seed=1)], group)
        gathered = [torch.empty(6), torch.empty(3)]
        # gloo cannot coalesce on a device.
        device = None if group is gloo else torch.device("cpu")
        with dist._coalescing_manager(group, device, async_ops=True) as manager:
            for output in gathered:
                dist.all_gather_single(output, values(len(output) // SIZE), group)
        manager.wait()
        lazy = [
            functional.all_reduce(values(5), "max", group),
            functional.broadcast(values(5), 1, group),
            functional.all_gather_tensor(values(2, 3), 0, group),
            functional.reduce_scatter_tensor(values(6, 2), "sum", 0, group),
            functional.all_to_all_single(values(6), None, None, group),
            *functional.all_reduce_coalesced([values(2), values(3)], "sum", group),
        ]
        dist.all_reduce(lazy[0], group=group)
        return summed, lists, gathered, [each + 0 for each in lazy]

    assert_equal(run(dist.group.WORLD), run(gloo))


def test_objects_and_barriers():
    dist.all_gather_object(everyone := [None] * SIZE, "x" * RANK)
    dist.broadcast_object_list(sent := [{"rank": RANK}], 2)
    dist.gather_object(RANK, at_root := [None] * SIZE if RANK == 0 else None)
    dist.scatter_object_list(part := [None], ["a", "bb", "ccc"], 1)
    assert (everyone, sent, len(part[0])) == (["", "x", "xx"], [{"rank": 2}], RANK + 1)
    assert at_root == ([0, 1, 2] if RANK == 0 else None)
    dist.barrier(device_ids=[0])
    dist.barrier(async_op=True).wait()
    dist.monitored_barrier(dist.new_group(backend="gloo"), timedelta(minutes=5))


def test_a_call_returns_before_the_others_have_made_theirs(gloo):
    tensor = torch.ones(50_000)
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0][0].item())
        with pytest.raises(hvd.HorovodInternalError, match=r"all_reduce timed out after 0\.01 s"):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed() and not future.done()
        dist.barrier(gloo)
        # This waits in C++, so only another thread can end it.
        assert torch.futures.wait_all([future]) == [3]
    else:
        dist.barrier(gloo)
        dist.all_reduce(tensor)


def test_many_calls_in_flight_and_none_that_is_dropped_keeps_its_tensor():
    tensors = [torch.tensor([index]) for index in range(300)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    assert [work.result()[0].item() for work in reversed(works)] == [3 * index for index in range(300)][::-1]
    dist.all_reduce(dropped := torch.ones(1), async_op=True)
    dropped = weakref.ref(dropped)
    dist.barrier()
    gc.collect()
    assert dropped() is None


def test_a_collective_in_a_callback_meets_its_like_whenever_it_runs(gloo):
    inner, outer = torch.tensor([1.0]), torch.tensor([10.0])
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if RANK == 0:
        dist.all_reduce(outer, async_op=True)
    first.then(lambda _: dist.all_reduce(inner, async_op=True).get_future().wait()).wait()
    if RANK != 0:
        dist.all_reduce(outer)
    dist.barrier()
    assert (inner, outer) == (3, 30)


def test_groups_keep_apart_also_on_threads_and_beside_process_sets():
    earlier = hvd.add_process_set([0, 2])
    ranks = [[0, 2], [0, 2], [1, 2], [1], None]
    groups = [dist.new_group(each) for each in ranks]
    later = hvd.add_process_set([1, 2])
    assert hvd.remove_process_set(earlier) and hvd.remove_process_set(later)
    results = {}

    def use(index):
        tensor, members = torch.tensor([10.0 * index + RANK]), ranks[index] or [0, 1, 2]
        for _ in range(20):
            dist.all_gather(gathered := [torch.empty(1) for _ in members], tensor, groups[index])
        dist.broadcast(tensor, members[-1], groups[index])
        results[index] = [each.item() - 10 * index for each in [*gathered, tensor]] == [*members, members[-1]]

    own = [index for index, each in enumerate(ranks) if each is None or RANK in each]
    threads = [threading.Thread(target=use, args=[index]) for index in own]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(own, True)
    assert [dist.get_rank(each) for each in groups[2:]] == [[-1, -1, 0], [0, 0, 1], [1, -1, 2]][RANK]
    dist.destroy_process_group(groups[0])


def test_a_group_that_only_its_members_make_and_a_mesh():
    if RANK < 2:
        group = dist.new_group([0, 1], use_local_synchronization=True)
        dist.all_reduce(tensor := torch.tensor(RANK + 1), group=group)
        assert tensor == 3
    dist.barrier()
    mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("across", "alone"))
    sums = [functional.all_reduce(torch.ones(1), "sum", mesh[name]).item() for name in mesh.mesh_dim_names]
    assert sums == [3, 1]


def test_messages():
    following, previous = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    # Every rank sends first, and more than a group's collectives may have in flight.
    received = [torch.empty(3, 2).T for _ in range(200)]
    sends = [dist.P2POp(dist.isend, values(2, 3, seed=seed), following) for seed in range(200)]
    for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, each, previous) for each in received]):
        work.wait()
    assert_equal(received, [values(2, 3, seed=seed, rank=previous) for seed in range(200)])
    if RANK == 0:
        works = [dist.isend(torch.full([50_000], tag), 2, tag=tag) for tag in (1, 2)]
        dist.send_object_list(["hello"], 2)
        assert all(work.wait() for work in works)
    elif RANK == 2:
        dist.recv_object_list(objects := [None], 0)
        for tag in (2, 1):
            assert dist.recv(tensor := torch.empty(50_000, dtype=torch.int64), 0, tag=tag) == 0
            assert tensor.eq(tag).all() and objects == ["hello"]
    dist.barrier()


@pytest.mark.parametrize(
    "call, words",
    [
        (
            lambda: dist.all_reduce(torch.ones(1 + RANK // 2)),
            r"all_reduce: .*shapes: \[1\] on ranks 0.1, \[2\] on rank 2",
        ),
        (lambda: (dist.broadcast if RANK else dist.reduce)(torch.ones(1), 0), "Mismatched operations"),
        (lambda: dist.broadcast(torch.ones(1), RANK), "Mismatched root ranks"),
        (
            lambda: dist.all_gather_single(torch.empty(SIZE * (RANK + 1)), torch.ones(RANK + 1)),
            r"all_gather_single: Mismatched sizes: the ranks sent \[1, 2, 3\]",
        ),
    ],
)
def test_a_mismatch_is_named_on_every_rank_and_the_group_goes_on(call, words):
    with pytest.raises(hvd.HorovodInternalError, match=words):
        call()
    dist.barrier()


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND), "BAND of torch.float32"),
        (lambda: dist.all_reduce(torch.ones(1, dtype=torch.uint32)), "SUM of torch.uint32"),
        (lambda: dist.all_gather_single(torch.empty(4), torch.ones(1)), "output of 3 elements, not 4"),
        (lambda: dist.all_gather_single(torch.empty(3).long(), torch.ones(1)), "one type"),
        (lambda: dist.all_gather([torch.empty(1)], torch.ones(1)), "each of 3 ranks, not 1"),
        (lambda: dist.reduce_scatter_single(torch.empty(2), torch.ones(4)), "its part of 4 elements"),
        (lambda: dist.all_to_all_single(torch.empty(4), torch.ones(4)), "split 4 rows evenly"),
        (lambda: dist.broadcast(torch.ones(1), 3), "no rank 3"),
        (lambda: dist.isend(torch.ones(1), RANK), "another rank"),
        (lambda: dist.recv(torch.ones(1)), "Give recv a src"),
        (lambda: dist.new_group([1, 0], sort_ranks=False), "ascending order"),
    ],
)
def test_a_bad_call_is_refused(call, words):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        call()


def test_the_timeline_has_the_calls(tmp_path):
    hvd.start_timeline(str(tmp_path / "timeline.json"))
    dist.barrier()
    dist.all_reduce(torch.ones(50_000))
    dist.barrier()
    hvd.stop_timeline()
    if RANK == 0:
        events = json.loads((tmp_path / "timeline.json").read_text())
        assert "world.call" in str(events) and "50000" in str(events)
