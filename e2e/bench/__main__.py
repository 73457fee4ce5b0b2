"""Measure Roundel beside its peers on two ranks, and print the tables of docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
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


def measure(contenders: dict[str, Contender], work: str, rounds: int, seconds: float) -> Samples:
    """The contenders take turns, so that a slow spell of the machine hits all of them."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for number in range(1, rounds + 1):
        for name, (library, launcher) in contenders.items():
            print(f"{work}, round {number} of {rounds}: {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                command = [*launcher, sys.executable, "-m", "bench.rank", library, work, str(seconds), folder]
                subprocess.run(command, env=os.environ | ON_LOOPBACK, check=True, stdout=sys.stderr)
                for case, times in json.loads(Path(folder, "times.json").read_text()).items():
                    samples[case][name] += times
    return samples


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def size(case: str) -> str:
    power = (int(case).bit_length() - 1) // 10
    return f"{int(case) >> 10 * power} {['B', 'KiB', 'MiB'][power]}"


def table(title: str, samples: Samples, cells: Callable[[dict[str, list[float]]], dict[str, str]]) -> None:
    rows = [{"": size(case) if case.isdigit() else case, **cells(times)} for case, times in samples.items()]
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
    median = {name: statistics.median(samples) for name, samples in times.items()}
    transports = [name.partition(", ")[2] for name in ROUNDEL]
    return {
        f"{transport}, to {peer}": f"{median.get(peer, median.get(f'{peer}, {transport}', 0)) / median[ours]:.2f}"
        for peer in peers
        for ours, transport in zip(ROUNDEL, transports, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs")
    rounds, seconds = (1, 0.0) if parser.parse_args().smoke else (5, 0.2)
    allreduces = measure(ALLREDUCERS, "allreduces", rounds, seconds)
    steps = measure(TRAINERS, "training_steps", rounds, seconds)
    ratio = "The peer's time over Roundel's:"
    table("Allreduce, in microseconds:", allreduces, lambda times: with_spread(times, 1e-6))
    table(ratio, allreduces, lambda times: speedups(times, ["gloo", "Open MPI"]))
    table("Training step, in milliseconds:", steps, lambda times: with_spread(times, 1e-3))
    table(ratio, steps, lambda times: speedups(times, ["DDP"]))


if __name__ == "__main__":
    main()
