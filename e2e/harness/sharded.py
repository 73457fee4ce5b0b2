"""Launches of the FSDP2 trainer, which all keep their checkpoints in one folder."""

import os
import subprocess
import sys
from pathlib import Path

import horovod.torch as hvd
import torch

from harness.cluster import REPOSITORY

TRAINER = REPOSITORY / "worker-runtime/python/tests/sharded_trainer.py"


class ShardedRuns:
    def __init__(self, location: Path) -> None:
        self.location = location
        self.folder = location / "one"

    def start(self, flags: str, **variables: object) -> "subprocess.Popen[str]":
        # With the UID of a job, no launch waits for the lease of one that was killed.
        own = {"ROUNDEL_CHECKPOINT": self.location, "ROUNDEL_RUN_ID": "one", "ROUNDEL_JOB_UID": "job"}
        return subprocess.Popen(
            ["horovodrun", *flags.split(), sys.executable, str(TRAINER)],
            env=os.environ | {name: str(each) for name, each in (own | variables).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, ranks: int, **variables: object) -> str:
        with self.start(f"-np {ranks}", **variables) as process:
            output, _ = process.communicate()
        assert process.returncode == 0, output
        return output

    def steps(self) -> list[int]:
        return sorted(int(each.stem.removeprefix("step-")) for each in self.folder.glob("*.json"))

    def assert_like_unsharded(self, step: int, **variables: object) -> None:
        """Compares the checkpoint of `step` with that of one rank which was never stopped."""
        self.finish(1, **{"SHARDING": "none"} | variables, STEPS=step, ROUNDEL_RUN_ID=f"calm-{step}")
        ours = hvd.elastic.load_checkpoint(self.folder, step)
        calm = hvd.elastic.load_checkpoint(self.location / f"calm-{step}")
        assert (ours["step"], ours["schedule"]) == (step, calm["schedule"])
        compared = [[each["model"], each["optimizer"]["state"], each["average"]] for each in (ours, calm)]
        torch.testing.assert_close(compared[0], compared[1], rtol=0, atol=1e-10)
