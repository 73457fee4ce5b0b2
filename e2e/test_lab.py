"""The lab's own promises. Run these while no lab is up."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from harness.cluster import REPOSITORY

LAB = REPOSITORY / "e2e/lab"


def lab(*arguments, **options):
    return subprocess.run([LAB, *arguments], stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def family(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    with suppress(OSError):
        return [
            pid,
            *(each for task in tasks for child in task.read_text().split() for each in family(int(child))),
        ]
    return []


def is_alive(pid):
    with suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


@pytest.mark.timeout(1500)
def test_a_local_script_runs_as_a_job_and_down_leaves_nothing_after_a_crash(tmp_path):
    script = tmp_path / "My Script.py"
    script.write_bytes(
        b"\xef\xbb\xbfimport sys, horovod.torch as hvd\r\nhvd.init()\r\nprint(hvd.size(), sys.argv[1:])\r\n"
    )
    folder = Path(os.environ["ROUNDEL_TOOLS"], "lab")
    lab("up")
    try:
        lab("exec", "kubectl", "apply", "-f", "-", input=lab("job", script, "--text", "$(HOSTNAME) $$"))
        lab("exec", "kubectl", "wait", "hvd/my-script", "--for=condition=Complete", "--timeout=2m")
        assert "2 ['--text', '$(HOSTNAME) $$']" in lab(
            "exec", "kubectl", "logs", "--selector=roundel.dev/index=0"
        )

        processes = family(int((folder / "pid").read_text()))
        assert len(processes) > 10 and Path(f"/proc/{processes[0]}").stat().st_uid != 0
        os.kill(processes[0], signal.SIGKILL)
    finally:
        lab("down")
    assert not folder.exists() and not list(filter(is_alive, processes))


def test_where_the_lab_cannot_run_it_says_so_and_points_to_kind(tmp_path):
    """`uname` is a test double here."""
    (tmp_path / "uname").write_text("#!/bin/sh\necho Darwin arm64\n")
    (tmp_path / "uname").chmod(0o755)
    result = subprocess.run(
        [LAB, "up"],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "it needs Linux" in result.stderr and "kind" in result.stderr


def test_the_demo_never_uses_a_cluster_that_was_not_asked_for(tmp_path):
    environment = os.environ | {"KUBECONFIG": str(tmp_path / "current"), "ROUNDEL_CLUSTER": ""}
    result = subprocess.run(
        [sys.executable, "-m", "harness.demo"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1 and "No cluster was asked for" in result.stderr
