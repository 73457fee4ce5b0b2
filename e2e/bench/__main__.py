"""Measure Roundel beside its peers on two ranks, and print the tables of docs/performance.md."""

import argparse
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple

HOROVODRUN = ["horovodrun", "-np", "2"]
MPIRUN = [
    "mpirun.openmpi",
    "--allow-run-as-root",
    "--oversubscribe",
    "-np",
    "2",
    "--mca",
    "pml",
    "ob1",
    "--mca",
    "btl",
]
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}
SIZES = {
    f"{count} {name}": count * unit
    for name, unit in UNITS.items()
    for count in [1, 4, 16, 64, 256]
    if 4 <= count * unit <= 64 << 20
}
MODELS = {"MLP, 10 M parameters": "mlp", "ResNet-18 on CIFAR-sized images": "resnet"}
START_WITHIN = 120

# The samples of each case, for each contender.
Samples = dict[str, dict[str, list[float]]]


class Contender(NamedTuple):
    library: str
    launcher: list[str]


ROUNDEL = {
    "Roundel, shared memory": Contender("Roundel", HOROVODRUN),
    "Roundel, TCP": Contender("Roundel", ["env", "ROUNDEL_SHARED_MEMORY=0", *HOROVODRUN]),
}
ALLREDUCERS = {
    **ROUNDEL,
    "gloo": Contender("Gloo", HOROVODRUN),
    "Open MPI, shared memory": Contender("OpenMpi", [*MPIRUN, "self,vader"]),
    "Open MPI, TCP": Contender("OpenMpi", [*MPIRUN, "self,tcp"]),
}
TRAINERS = {
    "no communication": Contender("Alone", HOROVODRUN),
    **ROUNDEL,
    "DDP": Contender("Gloo", HOROVODRUN),
}


class Ranks:
    """A contender's two running processes."""

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections

    def time(self, case: int | str, calls: int) -> float:
        """The mean seconds of `calls` calls in a row, on the slower rank."""
        for connection in self._connections:
            connection.send((case, calls))
        return max(float(connection.recv()) for connection in self._connections)


@contextmanager
def started(contender: Contender) -> Iterator[Ranks]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/driver")
        listener.listen()
        listener.settimeout(START_WITHIN)
        command = [*contender.launcher, sys.executable, "-m", "bench.rank", contender.library, folder]
        with subprocess.Popen(command, env=os.environ | ON_LOOPBACK, stdout=sys.stderr) as launcher:
            try:
                connections = [Connection(listener.accept()[0].detach()) for _ in range(2)]
                yield Ranks(connections)
                for connection in connections:
                    connection.send(None)
                launcher.wait()
            finally:
                launcher.terminate()


def measure(
    contenders: dict[str, Contender], cases: Mapping[str, int | str], turns: int, seconds: float
) -> Samples:
    """The contenders take short turns, so that a slow spell of the machine hits all of them."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        running = {name: stack.enter_context(started(contender)) for name, contender in contenders.items()}
        for title, case in cases.items():
            print(f"Measuring: {title}", file=sys.stderr)
            calls = {name: math.ceil(seconds / ranks.time(case, 2)) for name, ranks in running.items()}
            for _ in range(turns):
                for name, ranks in running.items():
                    samples[title][name].append(ranks.time(case, calls[name]))
    return samples


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def table(title: str, samples: Samples, cells: Callable[[dict[str, list[float]]], dict[str, str]]) -> None:
    rows = [{"": case, **cells(times)} for case, times in samples.items()]
    print(f"\n{title}\n")
    for line in [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print(f"| {' | '.join(line)} |")


def with_spread(times: dict[str, list[float]], unit: float) -> dict[str, str]:
    quartiles = {name: statistics.quantiles(samples) for name, samples in times.items()}
    return {
        name: f"{figure(mid / unit)} ± {(high - low) / 2 / mid:.0%}"
        for name, (low, mid, high) in quartiles.items()
    }


def speedups(times: dict[str, list[float]], peers: list[str]) -> dict[str, str]:
    """A peer that has a choice of transport meets Roundel on the same one."""
    cells = {}
    for peer in peers:
        for transport in ["shared memory", "TCP"]:
            turns = zip(
                times.get(f"{peer}, {transport}") or times[peer], times[f"Roundel, {transport}"], strict=True
            )
            cells[f"{transport}, to {peer}"] = (
                f"{statistics.median(theirs / ours for theirs, ours in turns):.2f}"
            )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs")
    turns, seconds = (2, 0.001) if parser.parse_args().smoke else (25, 0.04)
    allreduces = measure(ALLREDUCERS, SIZES, turns, seconds)
    steps = measure(TRAINERS, MODELS, turns, 10 * seconds)
    ratio = "The peer's time over Roundel's:"
    table("Allreduce, in microseconds:", allreduces, lambda times: with_spread(times, 1e-6))
    table(ratio, allreduces, lambda times: speedups(times, ["gloo", "Open MPI"]))
    table("Training step, in milliseconds:", steps, lambda times: with_spread(times, 1e-3))
    table(ratio, steps, lambda times: speedups(times, ["DDP"]))


if __name__ == "__main__":
    main()
