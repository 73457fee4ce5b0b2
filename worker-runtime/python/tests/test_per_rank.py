"""What differs by rank, through real kills, changes of size and checkpoints."""

import itertools

import horovod.torch as hvd
import pytest

from harness.planned_job import PlannedJob, column


@pytest.fixture
def job(tmp_path):
    return PlannedJob(tmp_path)


@pytest.mark.parametrize("kind", ["numpy", "subclass"])
def test_kills_and_a_resume_at_a_constant_size_change_no_draw_of_any_rank(job, kind):
    calm = job.run(kind, 4)
    for name in "python", "numpy", "own":
        assert len({value for log in calm for value in column(log, name)}) == 4 * 12
    job.run(kind, 4, "--min-np 4", kills={0: 3, 2: 1, 5: 0}, steps=7, saves=True)
    assert job.run(kind, 4, saves=True) == calm and "resumed from" in job.output
    stored = hvd.elastic.load_checkpoint(job.checkpoints)
    assert stored["log"] == calm and [each.tolist() for each in stored["total"]] == [
        [12 * n] * 2 for n in range(4)
    ]


def test_an_entry_waits_for_its_rank_and_a_new_rank_gets_streams_of_its_own(job):
    calm = job.run("numpy", 3)
    logs = job.run("numpy", 3, "--min-np 1 --max-np 4", sizes={2: 2, 4: 1, 6: 4}, first_seed=True)
    assert [column(log, "step") for log in logs] == [
        [*range(12)],
        [*range(4), *range(6, 12)],
        [*range(2), *range(6, 12)],
        [*range(6, 12)],
    ]
    for name in "python", "numpy", "own":
        draws = [column(log, name) for log in logs]
        assert [column(log, name)[: len(each)] for log, each in zip(calm, draws, strict=False)] == draws[:3]
        assert len({value for each in draws for value in each}) == sum(map(len, draws))
    shared = {row["step"]: row["shared"] for row in calm[0]}
    assert all(row["shared"] == shared[row["step"]] for log in logs for row in log)


def test_streams_that_the_script_keeps_in_step_stay_so_at_any_size(job):
    logs = job.run("numpy", 2, "--min-np 1 --max-np 3", sizes={2: 1, 4: 3}, in_step=True)
    assert [column(log, "python")[-8:] for log in logs] == [column(logs[0], "python")[4:]] * 3


def test_a_stop_at_a_check_saves_the_ranks_values_of_that_step(job):
    job.run("numpy", 1, saves=True, stop_at=5, code=143)
    stored = hvd.elastic.load_checkpoint(job.checkpoints)
    assert stored["step"] == len(stored["log"][0]) == 6


def test_pytorch_ends_with_the_calm_runs_bits_and_each_loader_reads_its_ranks_data(job):
    calm = job.run("torch", 2)
    for name, epoch in itertools.product(
        ["distributed", "stateful", "streamed", "elastic", "rebuilt"], range(3)
    ):
        batches = [batch for log in calm for batch in column(log, name)[4 * epoch : 4 * epoch + 4]]
        assert sorted(index for batch in batches for index in batch) == [*range(16)], name
    assert column(calm[0], "shuffled") != column(calm[1], "shuffled")
    assert job.run("torch", 2, "--min-np 2", kills={6: 0}) == calm
