"""Measure GlobalBatches with a slow worker, and beside a plain DataLoader, for docs/performance.md."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from bench.report import publish, ratio, table, with_spread

PAGE = Path(__file__).parents[2] / "docs/performance.md"


def measure(ranks: int, name: str, cases: list[list[int]]) -> list[dict[str, list[float]]]:
    rank = [sys.executable, "-m", "bench.batches_rank", name, json.dumps(cases)]
    ended = subprocess.run(
        ["horovodrun", "-np", str(ranks), *rank], stdout=subprocess.PIPE, text=True, check=True
    )
    results: list[dict[str, list[float]]] = json.loads(ended.stdout.rpartition("<stdout>:")[2])
    return results


def slow_worker(steps: int) -> str:
    (seconds,) = measure(4, "slow_worker", [[steps]])
    titles = {
        "even": "all are equally fast",
        "slow": "one is three times as slow, with `balance=False`",
        "balanced": "one is three times as slow",
    }
    return table(
        {
            "4 workers, 32 micro-batches of 10 ms": title,
            "a step, ms": with_spread(seconds[name], 1e-3),
            "over the first": f"{ratio(seconds[name], seconds['even']):.2f}",
        }
        for name, title in titles.items()
    )


def cost(steps: int) -> str:
    rows = []
    # Each rank and each loader worker has a core of its own on a machine with two.
    for ranks, loops in {1: [(1, 0), (4, 0), (4, 1)], 2: [(1, 0), (4, 0)]}.items():
        cases = [[steps // micro_batches, micro_batches, workers] for micro_batches, workers in loops]
        for (micro_batches, workers), seconds in zip(loops, measure(ranks, "cost", cases), strict=True):
            rows.append(
                {
                    "ranks": str(ranks),
                    "micro-batches of each": str(micro_batches),
                    "loader workers": str(workers),
                    "`DataLoader`, ms": with_spread(seconds["plain"], 1e-3),
                    "`GlobalBatches`, ms": with_spread(seconds["global"], 1e-3),
                    "cost": f"{ratio(seconds['global'], seconds['plain']) - 1:+.1%}",
                }
            )
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.batches", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    text = "\n\n".join([slow_worker(4 if options.smoke else 20), cost(12 if options.smoke else 200)])
    print(text)
    if not options.smoke:
        publish(PAGE, "batches", text)


if __name__ == "__main__":
    main()
