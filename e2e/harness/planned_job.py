"""Runs `per_rank_trainer.py` under horovodrun. That script brings about the faults of a plan itself."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.cluster import REPOSITORY

HOSTS = ["localhost", "127.0.0.1", "127.0.0.2", "127.0.0.3"]
TRAINER = REPOSITORY / "worker-runtime/python/tests/per_rank_trainer.py"

# What one rank drew and read in each step.
Log = list[dict[str, Any]]


def column(log: Log, name: str) -> list[Any]:
    return [row[name] for row in log]


class PlannedJob:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.checkpoints = folder / "saved/one"
        self.output = ""

    def run(self, kind: str, ranks: int, flags: str = "", code: int = 0, **plan: Any) -> list[Log]:
        """Returns the last ranks' logs. With `flags` the job is elastic, and with `saves` it resumes."""
        folder = self._folder / str(len([*self._folder.iterdir()]))
        folder.mkdir()
        (folder / "hosts").write_text("\n".join(HOSTS[:ranks]))
        elastic = ["--host-discovery-script", "cat hosts", "--blacklist-cooldown-range", "1", "1"]
        launcher = ["horovodrun", "-np", str(ranks), *(elastic if flags else []), *flags.split()]
        variables = {"OMP_NUM_THREADS": "1", "PLAN": json.dumps({"hosts": HOSTS} | plan)}
        if plan.get("saves"):
            variables |= {"ROUNDEL_CHECKPOINT": str(self.checkpoints.parent), "ROUNDEL_RUN_ID": "one"}
        done = subprocess.run(
            [*launcher, sys.executable, str(TRAINER), kind],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = done.stdout
        assert done.returncode == code, self.output
        assert self.output.count("exited with code 137") == len(plan.get("kills", {})), self.output
        return [json.loads(each.read_text()) for each in sorted(folder.glob("rank-*"))]
