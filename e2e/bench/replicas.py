"""Measure the share of training that goes into comparing replicas, and the checksum beside a bare copy."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import torch
from horovod.torch.elastic._replicas import TorchReplicas

from bench.report import number, publish, ratio, table

PAGE = Path(__file__).parents[2] / "docs/performance.md"
RANKS = 2
LAYERS = 16
TURNS = 9


def seconds(call: Callable[[], object]) -> float:
    started = time.monotonic()
    call()
    return time.monotonic() - started


def make_state(mebibytes: float) -> hvd.elastic.TorchState:
    width = round((mebibytes * 2**20 / 4 / LAYERS) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    return hvd.elastic.TorchState(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3)))


class Commits:
    """Trains with a commit at each step, and times those with a comparison apart from the rest."""

    def __init__(self) -> None:
        self.ordinary: list[float] = []
        # The seconds that each took, and when it ended.
        self.compared: list[tuple[float, float]] = []
        self._reads = 0

    def train(self, state: hvd.elastic.TorchState, duration: float) -> None:
        find = state._replicas

        def counted(committed: bool) -> Any:
            self._reads += 1
            return find(committed)

        vars(state)["_replicas"] = counted
        inputs, end = torch.randn(8, state.model[0].in_features), time.monotonic() + duration
        while not hvd.broadcast_object(time.monotonic() > end and len(self.compared) > 1):
            state.optimizer.zero_grad()
            state.model(inputs).square().mean().backward()
            state.optimizer.step()
            reads = self._reads
            hvd.barrier()
            cost = seconds(state.commit)
            if self._reads == reads:
                self.ordinary.append(cost)
            else:
                self.compared.append((cost, time.monotonic()))


def measure(mebibytes: float, duration: float) -> dict[str, str]:
    state, commits = make_state(mebibytes), Commits()
    hvd.elastic.run(commits.train)(state, duration)
    # From the end of the first comparison to the end of the last, so that only whole periods count.
    (_, start), *later = commits.compared
    extra = [cost - statistics.median(commits.ordinary) for cost, _ in later]
    span = later[-1][1] - start

    replicas, weights = TorchReplicas(state._structure), [each.data for each in state.model.parameters()]
    targets = [each.clone() for each in weights]
    checksums, copies = [], []
    for _ in range(TURNS):
        checksums.append(seconds(lambda: [replicas._checksum(each) for each in weights]))
        copies.append(seconds(lambda: [*map(torch.Tensor.copy_, targets, weights)]))
    return {
        "weights": f"{mebibytes:g} MiB",
        "one comparison, ms": number(statistics.median(extra) * 1e3),
        "seconds between two": number(span / len(later)),
        "share of the time": f"{sum(extra) / span:.2%}",
        "checksum, GB/s": number(sum(each.nbytes for each in weights) / statistics.median(checksums) / 1e9),
        "its time ÷ a copy's": number(ratio(checksums, copies)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mebibytes", type=float, nargs="+", default=[1, 16, 128], help="sizes of the weights"
    )
    parser.add_argument("--seconds", type=float, default=12, help="of training for each size")
    parser.add_argument("--smoke", action="store_true", help="only print the table, and publish nothing")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        torch.set_num_threads(1)
        hvd.init()
        row = measure(args.mebibytes[0], args.seconds)
        if hvd.rank() == 0:
            print(json.dumps(row))
        return
    rows = []
    for size in args.mebibytes:
        rank = [
            sys.executable,
            "-m",
            "bench.replicas",
            "--as-rank",
            f"--mebibytes={size}",
            f"--seconds={args.seconds}",
        ]
        output = subprocess.check_output(["horovodrun", "-np", str(RANKS), *rank], text=True)
        rows.append(json.loads(output[output.index("{") :]))
    print(text := table(rows))
    if not args.smoke:
        publish(PAGE, "replicas", text)


if __name__ == "__main__":
    main()
