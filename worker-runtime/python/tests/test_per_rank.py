"""What differs by rank, through real kills, changes of size and checkpoints."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import horovod.torch as hvd
import pytest

HOSTS = ["localhost", "127.0.0.1", "127.0.0.2", "127.0.0.3"]
TRAINER = Path(__file__).with_name("per_rank_trainer.py")


class Job:
    """Runs the trainer, which takes its faults from `plan`."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, kind, ranks, flags="", **plan):
        folder = self.folder / str(len([*self.folder.iterdir()]))
        folder.mkdir()
        (folder / "hosts").write_text("\n".join(HOSTS[:ranks]))
        elastic = ["--host-discovery-script", "cat hosts", "--blacklist-cooldown-range", "1", "1"]
        command = ["horovodrun", "-np", str(ranks), *(elastic if flags else []), *flags.split()]
        variables = {"OMP_NUM_THREADS": "1", "PLAN": json.dumps({"hosts": HOSTS} | plan)}
        if "run" in plan:
            variables |= {"ROUNDEL_CHECKPOINT": str(self.folder / "saved"), "ROUNDEL_RUN_ID": plan["run"]}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            [*command, sys.executable, TRAINER, kind], cwd=folder, env=os.environ | variables, **pipes
        )
        self.output = done.stdout
        assert done.returncode == plan.get("code", 0), done.stdout
        kills = len(re.findall("exited with code 137", done.stdout))
        assert kills == len(plan.get("kills", {})), done.stdout
        return [json.loads(each.read_text()) for each in sorted(folder.glob("rank-*"))]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def column(log, name):
    return [row[name] for row in log]


@pytest.mark.parametrize("kind", ["numpy", "subclass"])
def test_kills_and_a_resume_at_a_constant_size_change_no_draw_of_any_rank(job, kind):
    calm = job.run(kind, 4)
    for name in "python", "numpy", "own":
        assert len({value for log in calm for value in column(log, name)}) == 4 * 12
    job.run(kind, 4, "--min-np 4", kills={0: 3, 2: 1, 5: 0}, steps=7, run="one")
    assert job.run(kind, 4, run="one") == calm and "resumed from" in job.output
    stored = hvd.elastic.load_checkpoint(job.folder / "saved/one")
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


def test_a_stop_at_a_check_saves_each_ranks_values_of_that_step(job):
    job.run("numpy", 2, run="one", stop_at=5, code=143)
    stored = hvd.elastic.load_checkpoint(job.folder / "saved/one")
    assert stored["step"] == 6 and [len(log) for log in stored["log"]] == [6, 6]


def test_pytorch_ends_with_the_calm_runs_bits_and_each_loader_reads_its_ranks_data(job):
    calm = job.run("torch", 3)
    for name in "distributed", "stateful", "streamed", "elastic", "rebuilt":
        for epoch in range(3):
            batches = [batch for log in calm for batch in column(log, name)[4 * epoch : 4 * epoch + 4]]
            assert sorted(index for batch in batches for index in batch) == [*range(24)], name
    assert len({str(column(log, "shuffled")) for log in calm}) == 3
    job.run("torch", 3, "--min-np 3", kills={2: 1, 4: 0}, steps=7, run="one")
    assert job.run("torch", 3, run="one") == calm and "resumed from" in job.output


def test_a_distributed_sampler_gives_each_sample_once_through_changes_of_size(job):
    kind = "loaders distributed stateful elastic"
    # The first epoch has 2 steps on 3 ranks and 5 on 2. The next launch ends it, and reads one more.
    job.run(kind, 3, "--min-np 2", sizes={2: 2}, steps=7, run="one")
    job.run(kind, 1, steps=7 + 8 + 24, run="one")
    rows = [row for log in hvd.elastic.load_checkpoint(job.folder / "saved/one")["log"] for row in log]
    for name, epoch in itertools.product(kind.split()[1:], range(2)):
        assert sorted(row[name][0] for row in rows if row["epoch"] == epoch) == [*range(24)], name


def test_a_loader_that_all_ranks_have_alike_goes_on_at_another_size(job):
    logs = job.run("loaders whole", 3, "--min-np 2", sizes={2: 2})
    assert [column(log, "whole") for log in logs] == [[[index] for index in range(12)]] * 2


def test_a_loader_that_was_built_for_another_rank_is_refused(job):
    job.run("loaders shard", 3, "--min-np 3", kills={2: 1}, code=1)
    assert re.search(r'loader "loaders" of rank 1 was built for rank 2 of 3.*reset callback', job.output)


def test_a_loader_that_cannot_be_divided_anew_refuses_another_size(job):
    job.run("loaders shard", 1, steps=2, run="one")
    job.run("loaders shard", 2, run="one", code=1)
    assert "has read as one of 1, and on 2 ranks it would repeat or skip samples" in job.output
