"""Runs the tests of the torch.distributed back end, under any of the tools' Pythons."""

import os
import subprocess
import sys
from pathlib import Path

import horovod

from harness.cluster import REPOSITORY

TESTS = REPOSITORY / "worker-runtime/python/tests/distributed"
SUITES = sorted(TESTS.glob("ranks_*.py"))


def train_through_kills(folder: Path, kills: list[str], environment: str | None = None) -> None:
    """Three hosts train DDP models. Each kill takes rank 0, whose host then joins again."""
    tools = Path(os.environ["ROUNDEL_TOOLS"])
    python = sys.executable if environment is None else tools / environment / "bin/python"
    (folder / "horovod").symlink_to(Path(horovod.__file__).parent)
    flags = "-np 3 --min-np 2 -H 127.0.0.1:1,127.0.0.2:1,127.0.0.3:1 --blacklist-cooldown-range 1 1"
    command = ["horovodrun", *flags.split(), "env", f"PYTHONPATH={folder}", python, TESTS / "elastic_ddp.py"]
    result = subprocess.run([*command, *kills], cwd=folder, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0 and output.count("the weights are right") == 3, output
    assert output.count("exited with code 137") == len(kills) and "Traceback" not in output, output
    assert output.count("lost a peer in") >= sum(kill.endswith("backward") for kill in kills), output
    assert "at size 2" in output, output
