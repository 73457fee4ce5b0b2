"""A running elastic job on this machine, and the events that its ranks log."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from harness.elastic_launch import TORCHRUN, offer_hosts

Event = dict[str, Any]
WAIT_SECONDS = 180


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events: list[Event] = []
        self.launcher: subprocess.Popen[bytes]
        self._read = 0
        (folder / "events").touch()

    def offer(self, hosts: int) -> None:
        offer_hosts(self.folder, range(1, hosts + 1))

    def until(self, holds: Callable[[Event], bool], after: float = 0) -> Event:
        """The first event since `after` of which `holds` is true."""
        deadline, checked = time.monotonic() + WAIT_SECONDS, 0
        while time.monotonic() < deadline and self.launcher.poll() is None:
            with (self.folder / "events").open("rb") as log:
                log.seek(self._read)
                whole_lines = b"".join(log.read().rpartition(b"\n")[:2])
            self._read += len(whole_lines)
            self.events += map(json.loads, whole_lines.splitlines())
            if found := [event for event in self.events[checked:] if event["time"] > after and holds(event)]:
                return found[0]
            checked = len(self.events)
            time.sleep(0.1)
        raise TimeoutError(f"The job made no progress:\n{(self.folder / 'output').read_text()[-3000:]}")

    def step(self, size: int, rank: int = 0, after: float | None = None) -> Event:
        since = time.monotonic() if after is None else after
        return self.until(lambda event: (event.get("size"), event.get("rank")) == (size, rank), since)

    def of(self, kind: str, start: float, end: float) -> list[Event]:
        """Rank 0's events of one kind."""
        of_kind = (event for event in self.events if event["event"] == kind and event["rank"] == 0)
        return [event for event in of_kind if start <= event["time"] <= end]

    def recover(self, rank: int, size: int) -> float:
        """The seconds from `kill -9` until every rank of the new membership has finished a step."""
        victim = self.step(size, rank)["pid"]
        self.events.clear()
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        entered = self.until(lambda event: event["event"] == "entered", killed)["time"]
        size = self.until(lambda event: event["event"] == "step", entered)["size"]
        return float(max(self.step(size, each, entered)["time"] for each in range(size)) - killed)


@contextmanager
def _started(launcher: list[str], mode: str, hosts: int, environment: Mapping[str, str]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        run = Run(Path(folder))
        run.offer(hosts)
        command = [*launcher, sys.executable, "-m", "bench.elastic_rank", mode, folder]
        settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment}
        with subprocess.Popen(
            command, cwd=folder, env=settings, stdout=output, stderr=output
        ) as run.launcher:
            try:
                run.step(hosts)
                yield run
            finally:
                run.launcher.terminate()


def _horovodrun(hosts: int) -> list[str]:
    discovery = ["--host-discovery-script", "cat hosts", "--blacklist-cooldown-range", "1", "1"]
    return ["horovodrun", "-np", str(hosts), "--min-np", "1", *discovery]


def roundel(hosts: int, mebibytes: int = 0, **environment: str) -> AbstractContextManager[Run]:
    return _started(_horovodrun(hosts), str(mebibytes), hosts, environment)


def ddp(hosts: int) -> AbstractContextManager[Run]:
    return _started(_horovodrun(hosts), "ddp", hosts, {})


def torchrun(ranks: int) -> AbstractContextManager[Run]:
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", "--no-python"]
    return _started(command, "torchrun", ranks, {})
