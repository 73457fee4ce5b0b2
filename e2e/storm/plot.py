"""The picture of a storm."""

from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt


class Sample(NamedTuple):
    seconds: float
    workers: int
    step: int


def draw(samples: list[Sample], faults: list[tuple[float, str]], path: Path) -> None:
    plt.rcParams.update(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "storm",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )
    figure, (kinds, workers, steps) = plt.subplots(3, sharex=True, figsize=(9, 6), layout="constrained")
    kinds.scatter(
        [seconds for seconds, _ in faults],
        [kind.replace("_", " ") for _, kind in faults],
        marker="x",
        color="tab:red",
    )
    seconds = [sample.seconds for sample in samples]
    workers.step(seconds, [sample.workers for sample in samples], where="post", linewidth=1)
    workers.set(ylabel="workers training", yticks=range(max(sample.workers for sample in samples) + 1))
    steps.plot(seconds, [sample.step for sample in samples])
    steps.set(ylabel="step", xlabel="seconds")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
