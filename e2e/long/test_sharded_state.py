"""FSDP2 through changes of size, losses of ranks and damage."""

import json
import subprocess
import sys

import horovod.torch as hvd
import pytest
import safetensors.torch
import torch

from harness.sharded import ShardedRuns


@pytest.fixture
def runs(tmp_path):
    return ShardedRuns(tmp_path)


def writers_of(runs, name):
    parts = json.loads(max(runs.folder.glob("*.json")).read_text())["tensors"][name]["parts"]
    return [each["file"].split(".")[2] for each in parts]


def test_a_checkpoint_of_4_ranks_loads_on_3_and_is_exported_whole(runs, tmp_path):
    runs.finish(4, STEPS=3)
    assert writers_of(runs, "model.0.weight") == ["rank-0", "rank-1", "rank-2", "rank-3"]
    assert runs.finish(3, STEPS=6, ROUNDEL_HOST_SNAPSHOTS=1).count("from step 3 on 3") == 3
    runs.assert_like_unsharded(6)

    export = "export", runs.folder, tmp_path / "model", "--only=model"
    subprocess.run([sys.executable, "-m", "horovod.runner._checkpoint", *export], check=True)
    expected = hvd.elastic.load_checkpoint(runs.folder)["model"]
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model"), dict(expected), rtol=0, atol=0
    )


def test_an_unsharded_run_goes_on_under_hsdp_whose_replicas_are_written_once_and_then_in_two_dimensions(runs):
    runs.finish(1, STEPS=2, SHARDING="none")
    runs.finish(4, STEPS=4, SHARDING="hsdp")
    assert writers_of(runs, "model.0.weight") == ["rank-0", "rank-1"]
    runs.finish(4, STEPS=6, SHARDING="tensor")
    assert len(writers_of(runs, "model.0.weight")) == len(writers_of(runs, "model.2.weight")) == 4
    runs.finish(1, STEPS=8, SHARDING="none")
    runs.assert_like_unsharded(8)


def test_damage_in_one_ranks_shards_takes_all_ranks_back(runs):
    for steps in (2, 4):
        runs.finish(2, STEPS=steps)
    file = max(runs.folder.glob("*.rank-1.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"1234")
    output = runs.finish(2, STEPS=5)
    assert output.count("from step 2 on 2") == 2 and "step 4 is damaged in another rank's shards" in output
    runs.assert_like_unsharded(5)


def test_a_lost_rank_restarts_even_an_elastic_job_which_stores_nothing_further(runs):
    runs.finish(2, STEPS=2)
    dies = "state.step == 5 and hvd.rank() == 1 and os.kill(os.getpid(), 9)"
    with runs.start(
        "-np 2 --min-np 1 --reset-limit 1 -H localhost:1,127.0.0.1:1", STEPS=8, EACH=dies
    ) as process:
        output, _ = process.communicate()
    assert process.returncode != 0 and "at step 4" in output and "step 2 on 1" not in output, output
    assert output.count("[0]<stdout>:from step 2 on 2") == 2 and runs.steps() == [2]


def test_a_shard_that_is_not_finite_keeps_all_from_being_saved(runs):
    spoils = "hvd.rank() == 1 and model[2].weight.detach().to_local().fill_(torch.nan)"
    with runs.start("-np 2", STEPS=1, EACH=spoils) as process:
        output, _ = process.communicate()
    assert process.returncode == 1 and '"model.2.weight" is no longer finite' in output, output
    assert not [*runs.folder.glob("step-*")]


def test_the_last_save_waits_for_the_store(runs):
    away = runs.folder.with_name("away")
    breaks = f"hvd.rank() or (os.rename('{runs.folder}', '{away}'), open('{runs.folder}', 'w').close())"
    with runs.start("-np 2", STEPS=1, EACH=breaks) as process:
        assert any("Cannot save checkpoints" in line for line in process.stdout)
        runs.folder.unlink()
        output, _ = process.communicate()
    assert process.returncode == 0 and runs.steps() == [1], output
