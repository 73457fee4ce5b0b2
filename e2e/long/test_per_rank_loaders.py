"""Loaders in a state, through real kills, changes of size and checkpoints."""

import itertools
import re

import horovod.torch as hvd
import pytest

from harness.planned_job import PlannedJob, column


@pytest.fixture
def job(tmp_path):
    return PlannedJob(tmp_path)


def test_kills_at_the_ends_of_an_epoch_and_a_resume_within_one_change_no_batch_and_no_bit(job):
    calm = job.run("torch", 3)
    job.run("torch", 3, "--min-np 3", kills={0: 1, 4: 0}, steps=7, saves=True)
    assert job.run("torch", 3, saves=True) == calm and "resumed from" in job.output


def test_a_distributed_sampler_gives_each_sample_once_through_changes_of_size(job):
    kind = "loaders distributed stateful elastic"
    # The first epoch has 2 steps on 3 ranks and 5 on 2. The next launch ends it, and reads one more.
    job.run(kind, 3, "--min-np 2", sizes={2: 2}, steps=7, saves=True)
    job.run(kind, 1, steps=7 + 8 + 24, saves=True)
    rows = [row for log in hvd.elastic.load_checkpoint(job.checkpoints)["log"] for row in log]
    for name, epoch in itertools.product(kind.split()[1:], range(2)):
        assert sorted(row[name][0] for row in rows if row["epoch"] == epoch) == [*range(24)], name


def test_a_loader_that_all_ranks_have_alike_goes_on_at_another_size(job):
    logs = job.run("loaders whole", 3, "--min-np 2", sizes={2: 2})
    assert [column(log, "whole") for log in logs] == [[[index] for index in range(12)]] * 2


def test_a_loader_that_was_built_for_another_rank_is_refused(job):
    job.run("loaders shard", 3, "--min-np 3", kills={2: 1}, code=1)
    assert re.search(
        r'loader "loaders.shard" of rank 1 was built for rank 2 of 3.*reset callback', job.output
    )


def test_a_loader_that_cannot_be_divided_anew_refuses_another_size(job):
    job.run("loaders shard", 1, steps=2, saves=True)
    job.run("loaders shard", 2, saves=True, code=1)
    assert "has read as one of 1, and on 2 ranks it would repeat or skip samples" in job.output
