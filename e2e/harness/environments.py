"""Runs the installed package under another Python, which sees nothing else of this environment."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import horovod

from harness.cluster import REPOSITORY

RANK_SUITES = sorted(REPOSITORY.glob("worker-runtime/python/tests/on_ranks/test_*.py"))


def run_in(environment: str | None, ranks: int, *arguments: str | Path) -> str:
    """`environment` is a part of `e2e/tools`, or None for this one. Returns the ranks' output."""
    python = (
        sys.executable
        if environment is None
        else Path(os.environ["ROUNDEL_TOOLS"], environment, "bin/python")
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "horovod").symlink_to(Path(horovod.__file__).parent)
        command = ["horovodrun", "-np", str(ranks), "env", f"PYTHONPATH={folder}", python, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_suites_pass(environment: str, ranks: int, *arguments: str | Path) -> None:
    output = run_in(environment, ranks, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *arguments)
    assert len(re.findall(r"<stdout>:\d+ passed", output)) == ranks
