"""Stock scripts for Hugging Face's Trainer and for Lightning, under horovodrun."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import horovod
import pytest

from harness import trainers
from harness.cluster import REPOSITORY, eventually
from harness.trainers import calm_run, launched, samples_by_step, steps_in

pytestmark = pytest.mark.timeout(1800)
each_library = pytest.mark.parametrize("library", trainers.LIBRARIES)


def kill_after(launch, size, counts):
    """Kills the ranks in turn, each after so many steps."""
    past = []
    for number, steps in enumerate(counts):
        past += launch.until_training(size, steps, past)
        os.kill(past[-1 - number % size].pid, signal.SIGKILL)
    launch.until_training(size, 1, past)


@each_library
def test_20_kills_and_evictions_leave_the_bits_of_a_run_without_roundel(library, tmp_path):
    trainers.require_calm_bits_through_faults(tmp_path, 20, library)


@each_library
def test_each_step_holds_the_same_samples_at_any_size(library, tmp_path):
    """The last step of an epoch is padded, and the run ends within rounding of the calm one."""
    arguments = library, "--exact", "--epochs=14"
    calm, calm_log = calm_run(tmp_path / "calm", 3, *arguments)
    with launched(tmp_path / "resized", 3, "-np 3 --min-np 1", *arguments, "--pause=0.25") as launch:
        past = launch.until_training(3, 4)
        # The survivors have only the snapshot to go on from, and 4 ranks cannot share 6 micro-batches.
        for hosts, size in ([2, 3], 2), ([3], 1), ([3, 4, 5, 6], 3):
            launch.offer(hosts)
            past += launch.until_training(size, 7, past)
        found = launch.finish()
    assert samples_by_step(launch.log()) == samples_by_step(calm_log)
    assert found["weights"] == pytest.approx(calm["weights"], abs=1e-9)
    assert "using 3 of 4 slots" in launch.log() and found["files"] == calm["files"]


@each_library
@pytest.mark.parametrize("workers", [0, 1])
def test_random_numbers_of_the_data_are_drawn_again_on_a_host_with_two_slots(library, workers, tmp_path):
    arguments = library, "--augment", f"--workers={workers}", "--epochs=5"
    calm, _ = calm_run(
        tmp_path / "calm", 1, *arguments, slots=2, ROUNDEL_PROTECT="1", ROUNDEL_NOMINAL_SIZE="2"
    )
    with launched(tmp_path / "stormy", 1, "-np 2", *arguments, "--pause=0.1", slots=2) as launch:
        kill_after(launch, 2, [4, 8, 6])
        trainers.require_same_result(launch.finish(), calm)


@each_library
def test_the_later_of_the_scripts_own_checkpoint_and_the_snapshot_wins(library, tmp_path):
    calm, _ = calm_run(tmp_path / "calm", 2, library, "--exact", "--epochs=6")
    arguments = library, "--exact", "--epochs=6", "--pause=0.2", "--resume"
    with launched(tmp_path / "stormy", 2, "-np 2", *arguments) as launch:
        past = launch.until_training(2, 12)
        launch.offer([2, 3])
        launch.until_training(2, 1, past)
        assert 10 < int(re.findall(r"resumed from step (\d+)", launch.log())[-1]) < 20
        eventually("the next checkpoint", lambda: steps_in(launch.log())[-1].number > 22)
    past = steps_in(launch.log())
    # A new launch has no snapshot.
    with launched(tmp_path / "stormy", 2, "-np 2", *arguments) as launch:
        resumed = launch.until_training(2, 4, past)
        assert steps_in(launch.log())[len(past)].number == 21
        os.kill(resumed[0].pid, signal.SIGKILL)
        launch.until_training(2, 1, past + resumed)
        assert launch.finish()["weights"] == calm["weights"]


@each_library
def test_a_finished_run_is_not_trained_again_and_more_epochs_go_on_from_it(library, tmp_path):
    saving = {"ROUNDEL_PROTECT": "1", "ROUNDEL_CHECKPOINT": "runs", "ROUNDEL_RUN_ID": "run"}
    first, log = calm_run(tmp_path, 1, library, "--epochs=1", **saving)
    again, later_log = calm_run(tmp_path, 1, library, "--epochs=1", **saving)
    assert again["digest"] == first["digest"] and steps_in(later_log) == steps_in(log)
    _, last_log = calm_run(tmp_path, 1, library, "--epochs=2", **saving)
    assert [each.number for each in steps_in(last_log)] == list(range(1, 37))

    export = [sys.executable, "-c", "from horovod.runner._checkpoint import main; main()", "export"]
    subprocess.run([*export, "runs/run", "weights.safetensors", "--only", "model"], cwd=tmp_path, check=True)
    with launched(tmp_path, 1, "-np 1 --reset-limit 0", library, "--samples=50", **saving) as launch:
        assert launch.process.wait(120) != 0
    assert "The training data, the batch size or the accumulation have changed" in launch.log()


@pytest.mark.parametrize(
    ("library", "options", "words"),
    [
        ("transformers", {"ignore_data_skip": True}, "it has ignore_data_skip=True"),
        ("lightning", {"reload_dataloaders_every_n_epochs": 1}, "it has reload_dataloaders_every_n_epochs"),
    ],
)
def test_what_cannot_be_protected_says_so_and_restarts_from_the_top(library, options, words, tmp_path):
    with launched(tmp_path, 1, "-np 1", library, f"--options={json.dumps(options)}", "--pause=0.2") as launch:
        kill_after(launch, 1, [3])
        launch.finish()
    assert launch.log().index(words) < launch.log().index("step 1 of")
    assert [each.number for each in steps_in(launch.log())].count(1) == 2


@each_library
@pytest.mark.parametrize("environment", [None, "newest"])
def test_our_back_end_gives_gloos_result(library, environment, tmp_path):
    python = (
        str(Path(os.environ["ROUNDEL_TOOLS"], environment, "bin/python")) if environment else sys.executable
    )
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/horovod").symlink_to(Path(horovod.__file__).parent)
    path = f"{tmp_path / 'packages'}:{trainers.environment()['PYTHONPATH']}"
    results = [
        calm_run(
            tmp_path / each,
            3,
            library,
            "--exact",
            f"--backend={each}",
            python=python,
            PYTHONPATH=path,
            ROUNDEL_PROTECT=protect,
        )[0]
        for each, protect in [("gloo", "0"), ("roundel", "1")]
    ]
    assert results[1]["weights"] == pytest.approx(results[0]["weights"], abs=1e-9)


@pytest.mark.parametrize(
    ("example", "arguments", "words"),
    [
        ("lora", ["--steps=12", "--length=32", "--batch=1"], "Saved the adapter"),
        ("lightning", ["--epochs=1", f"--data={os.environ.get('ROUNDEL_TOOLS')}/data"], "test accuracy 8"),
    ],
)
def test_an_example_goes_through_a_kill(example, arguments, words, tmp_path):
    script = REPOSITORY / "manifests/examples" / example / "train.py"
    saving = {"ROUNDEL_CHECKPOINT": "runs", "ROUNDEL_RUN_ID": "run", "ROUNDEL_CHECKPOINT_INTERVAL": "1"}
    variables = {"HF_HUB_OFFLINE": "0", "OMP_NUM_THREADS": "1"} | saving
    with launched(tmp_path, 2, "-np 2", *arguments, script=script, **variables) as launch:
        eventually("a checkpoint", lambda: any(tmp_path.glob("runs/run/step-*[1-9]*.json")), 300)
        children = subprocess.check_output(
            ["pgrep", "-P", str(launch.process.pid), "-f", "train.py"], text=True
        )
        os.kill(int(children.split()[0]), signal.SIGKILL)
        assert launch.process.wait(600) == 0
    assert words in launch.log() and re.search(r"resumed from step [1-9]", launch.log())
