"""Keras on `GlobalBatches` ends where one calm rank does, through a join, a kill and a resume."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

SCRIPT = Path(__file__).with_name("keras_batches.py")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("style", ["fit", "tape"])
@pytest.mark.parametrize("is_legacy", [0, 1], ids=["keras_3", "tf_keras"])
def test_a_disturbed_run_is_the_calm_one(style, is_legacy, tmp_path):
    tensorflow = Path(os.environ["ROUNDEL_TOOLS"], "tensorflow")
    assert tensorflow.exists(), "run e2e/tools tensorflow"

    def launch(weather, run_id, *flags):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tensorflow), os.environ.get("PYTHONPATH")])),
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "TF_USE_LEGACY_KERAS": str(is_legacy),
            "ROUNDEL_CHECKPOINT": "runs",
            "ROUNDEL_RUN_ID": run_id,
        }
        command = ["horovodrun", "-np", "1", *flags, sys.executable, SCRIPT, style, weather]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        output = subprocess.run(command, env=environment, cwd=tmp_path, text=True, **pipes).stdout
        print(output)
        return {(int(step), int(size)) for step, size in re.findall(r"step (\d+) of (\d+)", output)}

    (tmp_path / "hosts").write_text("localhost")
    steps = launch("stormy", "disturbed", "--max-np", "3", "--host-discovery-script", "cat hosts")
    assert {(2, 1), (3, 3), (8, 3), (8, 2), (13, 2)} <= steps and max(steps)[0] == 13
    assert min(launch("resumed", "disturbed"))[0] > 10
    assert len(launch("calm", "calm")) == 15
    resumed, calm = (numpy.load(tmp_path / f"{weather}.npy") for weather in ("resumed", "calm"))
    numpy.testing.assert_allclose(resumed, calm, rtol=0, atol=1e-9)
