"""kill -9 at seeded points of saves and prunes, in a folder and on a real S3 server."""

import os
import random
import subprocess
import sys
import time

import horovod.numpy as hvd
import pytest
from horovod.common._load_checkpoint import open_checkpoints

from harness.s3 import BUCKET, S3

KILLS = 25

# Each call of `train` ends with a save and a prune, so the process does little else.
TRAINER = """
import sys, numpy, horovod.numpy as hvd
hvd.init()
state = hvd.elastic.NumpyState(step=0, frozen=numpy.arange(200_000), trained=numpy.zeros(100_000))

@hvd.elastic.run
def train(state):
    state.step += 1
    state.trained += 1
    state.commit()

for _ in range(int(sys.argv[1])):
    train(state)
    print(state.step, flush=True)
"""


def kill_and_resume(location):
    # With the UID of a job, no launch waits for the lease of the one before.
    variables = {"CHECKPOINT": location, "RUN_ID": "one", "JOB_UID": "job", "CHECKPOINT_KEEP": "1"}
    options = {
        "env": os.environ | {f"ROUNDEL_{name}": each for name, each in variables.items()},
        "text": True,
    }
    moments, folder = random.Random(0), f"{location}/one"
    for _ in range(KILLS):
        with subprocess.Popen(
            [sys.executable, "-c", TRAINER, "100000"], stdout=subprocess.PIPE, **options
        ) as process:
            process.stdout.readline()
            started = time.monotonic()
            saved = int(process.stdout.readline())
            time.sleep(moments.random() * (time.monotonic() - started))
            process.kill()
            saved = max([saved, *map(int, process.stdout)])
        checkpoints = open_checkpoints(folder, None)
        for entry in checkpoints.entries():
            checkpoints.verify(entry)
        values = hvd.elastic.load_checkpoint(folder)
        assert values["step"] >= saved and (values["trained"] == values["step"]).all()
        assert values["frozen"].tolist() == [*range(200_000)]
    subprocess.run([sys.executable, "-c", TRAINER, "2"], check=True, **options)


def assert_nothing_is_left_over(folder):
    """Besides the last step's two files, there is the first step's, with the frozen values."""
    suffixes = sorted(each.suffix for each in folder.glob("step-*"))
    assert suffixes == [".json", ".safetensors", ".safetensors"]


def test_kills_leave_a_sound_checkpoint_in_a_folder(tmp_path):
    kill_and_resume(str(tmp_path))
    assert_nothing_is_left_over(tmp_path / "one")


@pytest.mark.timeout(600)
def test_kills_leave_a_sound_checkpoint_in_a_bucket(tmp_path, monkeypatch):
    s3 = S3(tmp_path / "s3")
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    with s3.running():
        kill_and_resume(f"s3://{BUCKET}")
        assert_nothing_is_left_over(tmp_path / "s3" / BUCKET / "one")
        assert not s3.unfinished_parts()
