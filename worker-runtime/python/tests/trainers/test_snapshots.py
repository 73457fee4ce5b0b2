"""A worker's snapshots, and the plan of a trainer's batches."""

import pytest
import torch
from horovod.torch._trainers import batches, memory
from horovod.torch._trainers.encoding import Encoded, decode
from horovod.torch._trainers.memory import Header, SnapshotMemory


@pytest.fixture
def snapshots(monkeypatch, tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    monkeypatch.setenv("ROUNDEL_SNAPSHOTS", f"{tmp_path}/a:{tmp_path}/b")
    return SnapshotMemory()


def write(snapshots, step, is_cut_short=False):
    encoded = Encoded(torch.full([100_000 * step], step))
    with snapshots.writing(Header(step, False, 0, encoded.length)) as target:
        encoded.write(target)
        if is_cut_short:
            raise InterruptedError


def test_a_write_that_is_cut_short_leaves_the_last_snapshot_to_the_next_process(snapshots):
    for step in range(1, 5):
        write(snapshots, step)
        with pytest.raises(InterruptedError):
            write(snapshots, step + 1, is_cut_short=True)
        assert decode(SnapshotMemory().read()).equal(torch.full([100_000 * step], step))


def test_snapshots_go_on_beside_one_that_a_checkpoint_reads(snapshots):
    write(snapshots, 1)
    exported = decode(snapshots.pin())
    for step in 2, 3, 4:
        write(snapshots, step)
    assert exported.eq(1).all() and snapshots.header().step == 4


def test_tensors_of_any_type_and_layout_come_back():
    tied = torch.arange(6.0).reshape(2, 3)
    tensors = [
        tied.T,
        tied,
        tied,
        torch.tensor(3),
        torch.ones(0, 2),
        torch.ones(3).bfloat16(),
        torch.eye(2).bool(),
    ]
    found = decode(memoryview(Encoded({"tensors": tensors, "sparse": tied.to_sparse()}).to_bytes()))
    assert all(
        one.equal(other) and one.dtype == other.dtype
        for one, other in zip(found["tensors"], tensors, strict=True)
    )
    assert found["tensors"][1] is found["tensors"][2] and found["sparse"].to_dense().equal(tied)


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory._free_bytes(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert memory._free_bytes(tmp_path) > 1000


def test_only_sizes_that_keep_every_count_whole_are_usable():
    assert batches.usable_sizes(4, 3, 30) == [1, 2, 3, 4, 6, 12]
    assert batches.usable_sizes(4, 3, 31) == [1, 2, 4]


def test_a_sampler_with_a_generator_of_its_own_gives_a_later_epoch_again():
    def plan(epoch):
        sampler = torch.utils.data.RandomSampler(range(40), generator=torch.Generator().manual_seed(1))
        original = torch.utils.data.BatchSampler(sampler, 4, False)
        place = {"nominal_size": 1, "rank": 0, "size": 1, "seed": 0}
        return batches.BatchPlan(
            original, batches.own_stream(original), 10, **place, current_epoch=lambda: epoch[0]
        )

    calm, orders = plan(epoch := [0]), []
    for epoch[0] in range(3):
        orders.append(list(calm))
    resumed = plan([2])
    resumed.seek(2, 4)
    assert list(resumed) == orders[2][4:] != orders[1][4:]
