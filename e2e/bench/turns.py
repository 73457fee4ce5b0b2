"""Runs contenders in short turns, so that a slow spell of the machine hits all of them."""

import math
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from bench.contenders import CONTENDERS, Place

START_TIMEOUT = 240

# A number of bytes to allreduce, or a model's name and its argument.
Case = int | tuple[str, float]
# The seconds of each turn, for each case and each contender.
Samples = dict[str, dict[str, list[float]]]


class Ranks:
    """A contender's processes."""

    def __init__(self, name: str, sockets: list[socket.socket]) -> None:
        self._name = name
        credentials = (each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12) for each in sockets)
        self._pids = [struct.unpack("3i", each)[0] for each in credentials]
        self._connections = [Connection(each.detach()) for each in sockets]

    def send_signal(self, number: int) -> None:
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def tell(self, message: object) -> None:
        self.send_signal(signal.SIGCONT)
        for connection in self._connections:
            connection.send(message)

    def time(self, case: Case, calls: int, warm_up: bool = False) -> float:
        """The mean seconds of `calls` calls in a row, on the slowest rank."""
        try:
            self.tell((case, calls, warm_up))
            seconds = max(float(connection.recv()) for connection in self._connections)
        except (ConnectionError, EOFError):
            raise SystemExit(f"A rank of {self._name} has gone") from None
        # Horovod keeps a core busy between its turns.
        self.send_signal(signal.SIGSTOP)
        return seconds

    def mebibytes(self) -> float:
        """The most that any rank has, without pages of files, which the kernel reclaims at will."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self._pids)
        return max(sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", each))) for each in statuses) / 1024

    def processor_seconds(self) -> float:
        """The mean of a rank, with all its threads."""
        threads = (path for pid in self._pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9 / len(self._pids)


def accept_rank(
    name: str, listener: socket.socket, launchers: list[subprocess.Popen[bytes]]
) -> socket.socket:
    for _ in range(START_TIMEOUT):
        with suppress(TimeoutError):
            return listener.accept()[0]
        if any(launcher.poll() is not None for launcher in launchers):
            break
    raise SystemExit(f"{name} did not start")


@contextmanager
def started(name: str, place: Place) -> Iterator[Ranks]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{folder}/driver")
        listener.listen()
        listener.settimeout(1)
        launchers = []
        for command in CONTENDERS[name].commands(place, folder):
            launchers.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr))
            )
            stack.callback(launchers[-1].send_signal, signal.SIGCONT)
            stack.callback(launchers[-1].terminate)
        ranks = Ranks(name, [accept_rank(name, listener, launchers) for _ in range(place.ranks)])
        stack.callback(ranks.send_signal, signal.SIGKILL)
        ranks.send_signal(signal.SIGSTOP)
        yield ranks
        ranks.tell(None)
        for launcher in launchers:
            # nsenter stops when its child does.
            launcher.send_signal(signal.SIGCONT)
            launcher.wait()


@contextmanager
def all_started(names: Sequence[str], place: Place) -> Iterator[dict[str, Ranks]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(started(name, place)) for name in names}


def take_turns(
    running: Mapping[str, Ranks], cases: Mapping[str, Case], turns: int, seconds: float
) -> Samples:
    """A turn lasts about `seconds`. With 0 it is one call, and nothing warms up."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for title, case in cases.items():
        print(f"Measuring {title}: {', '.join(running)}", file=sys.stderr)
        first = {
            name: ranks.time(case, 2 if seconds else 0, bool(seconds)) for name, ranks in running.items()
        }
        for _ in range(turns):
            for name, ranks in running.items():
                # The first calls are cold, and would make every turn too short.
                so_far = samples[title][name]
                calls = math.ceil(seconds / median(so_far or [first[name]])) if seconds else 1
                so_far.append(ranks.time(case, calls, warm_up=calls > 1))
    return samples


def measure(
    names: Sequence[str], place: Place, cases: Mapping[str, Case], turns: int, seconds: float
) -> Samples:
    with all_started(names, place) as running:
        return take_turns(running, cases, turns, seconds)
