"""Measure DDP on Roundel's back end: its overhead beside gloo, and its recovery beside torchrun."""

import argparse
from statistics import median

from bench.contenders import Place
from bench.elastic_run import ddp, torchrun
from bench.report import overhead, publish, table, with_spread
from bench.turns import measure
from harness.cluster import REPOSITORY

RANKS = 3


def step_overhead(turns: int) -> str:
    titles = {"alone": "no communication", "DDP on Roundel": "DDP on Roundel", "DDP": "DDP on gloo"}
    samples = measure([*titles], Place(1, 2), {"": ("MLP", 0)}, turns, 0.2)[""]
    added = {name: overhead(each, samples["alone"]) for name, each in samples.items()}
    rows = (
        {
            "": title,
            "a step, ms": with_spread(samples[name], 1e-3),
            "overhead, ms": "" if name == "alone" else f"{added[name] * 1e3:.1f}",
        }
        for name, title in titles.items()
    )
    share = added["DDP on Roundel"] / added["DDP"]
    return f"{table(rows)}\n\nThe overhead on Roundel is {share:.2f} of that on gloo."


def recovery(kills: int) -> str:
    """Both lose the same ranks, rank 0 first."""
    times = {}
    for title, job in {"DDP in `elastic.run`": ddp, "DDP under torchrun": torchrun}.items():
        with job(RANKS) as run:
            times[title] = [run.recover(kill % RANKS, RANKS) for kill in range(kills)]
    rows = (
        {
            "from `kill -9` to the next step": title,
            "median, s": f"{median(each):.3f}",
            "longest, s": f"{max(each):.3f}",
        }
        for title, each in times.items()
    )
    ours, theirs = map(median, times.values())
    return (
        f"{table(rows)}\n\nOver {kills} kills each, torchrun's median is {theirs / ours:.0f} times Roundel's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.distributed", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run briefly, and publish nothing")
    options = parser.parse_args()
    turns, kills = (3, 1) if options.smoke else (21, 3)
    text = f"{step_overhead(turns)}\n\n{recovery(kills)}"
    print(text)
    if not options.smoke:
        publish(REPOSITORY / "docs/performance.md", "distributed", text)


if __name__ == "__main__":
    main()
