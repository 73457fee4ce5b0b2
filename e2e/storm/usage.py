"""What the lab's long-lived processes hold, read from outside."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SAMPLE_INTERVAL = 0.25


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int


def _lab_processes() -> list[Path]:
    # e2e/lab gives the commands that it runs its folder as LAB.
    found = [Path("/proc", Path(os.environ["LAB"], "pid").read_text().strip())]
    for process in found:
        with suppress(OSError):
            lists = (task.read_text() for task in process.glob("task/*/children"))
            found.extend(Path("/proc", child) for children in lists for child in children.split())
    return found


def measure(worker: str, seconds: float) -> dict[str, Usage]:
    """The least that the operator, and the agent and the trainer of the worker with this hostname, hold over
    that time. What has leaked is in every sample, and what a checkpoint holds for a moment is not."""
    end = time.monotonic() + seconds
    samples = [_sample(worker)]
    while time.monotonic() < end:
        time.sleep(SAMPLE_INTERVAL)
        samples.append(_sample(worker))
    return {
        process: Usage._make(map(min, zip(*(each[process] for each in samples), strict=True)))
        for process in samples[0]
    }


def _sample(worker: str) -> dict[str, Usage]:
    usages = {}
    for process in _lab_processes():
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
            name = {"roundel-operato": "operator", "roundel-agent": "agent", "python": "trainer"}.get(
                fields["Name"].strip()
            )
            if name == "operator" or (
                name and f"HOSTNAME={worker}\0".encode() in (process / "environ").read_bytes()
            ):
                memory = int(fields.get("RssAnon", "0").split()[0]) / 1024
                usages[str(name)] = Usage(
                    memory, int(fields["Threads"]), len(list((process / "fd").iterdir()))
                )
    return usages
