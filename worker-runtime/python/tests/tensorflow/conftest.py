import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from horovod._roundel import Runtime


@pytest.fixture
def environment():
    folder = Path(os.environ["ROUNDEL_TOOLS"], "tensorflow")
    assert folder.exists(), "run e2e/tools tensorflow"
    paths = [str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TF_CPP_MIN_LOG_LEVEL": "2",
        # With one thread, a kernel that blocked would hold up all others.
        "TF_NUM_INTEROP_THREADS": "1",
        "TF_NUM_INTRAOP_THREADS": "1",
    }


@pytest.fixture
def succeed(environment, tmp_path):
    """Runs a command with TensorFlow at hand, and returns its output."""

    def succeed(*command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, env=environment | variables, cwd=tmp_path, text=True, **pipes)
        assert result.returncode == 0, result.stdout
        return result.stdout

    return succeed


@pytest.fixture
def pass_on_ranks(succeed):
    def pass_on_ranks(ranks, *suites, **variables):
        paths = [Path(__file__).with_name(f"ranks_{suite}.py") for suite in suites]
        inner = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *paths]
        output = succeed("horovodrun", "-np", str(ranks), *inner, **variables)
        assert len(re.findall(r"<stdout>:\d+ passed(, \d+ (skipped|warnings?))* in", output)) == ranks, output

    return pass_on_ranks


@pytest.fixture
def step_counter(monkeypatch):
    """For a test on ranks: a runtime that has counted no step, and counts those of tapes and optimizers."""
    runtime = Runtime(lambda engine, topology: None)
    monkeypatch.setattr("horovod.tensorflow._presence_check.runtime", runtime)
    return runtime
