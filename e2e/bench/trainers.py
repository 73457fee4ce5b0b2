"""Measure protected trainers beside torchrun with the trainers' own checkpoints, for docs/performance.md."""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any, NamedTuple

from bench.report import publish, table
from harness import trainers
from harness.cluster import REPOSITORY, eventually
from harness.elastic_launch import TORCHRUN
from harness.trainers import Launch, Step, launched, steps_in

RANKS = 2
# An MLP with a million parameters, in epochs that no run comes to the end of.
MODEL = "--width=1024", "--batch=256", "--samples=400000", "--epochs=100"
NEVER = 10**9
# What a protected trainer spends on snapshots.
TIME_SHARE = 0.01
TURN_SECONDS = 1.5
# By then the fork server has done its imports, which come once.
SETTLING_STEPS = 300
# Otherwise luck decides which job faults its tensors' pages in again at each step, at a cost of up to 4%.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}


class Loss(NamedTuple):
    """The seconds that one fault has cost."""

    until_next_step: float
    work: float
    in_all: float


def steps_of(launch: Launch) -> list[Step]:
    return [each for each in steps_in(launch.log()) if each.rank == 0]


def gaps(steps: list[Step]) -> list[float]:
    return [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]


@contextmanager
def roundel(library: str, protect: str = "1") -> Iterator[Launch]:
    arguments = library, *MODEL, f"--save-steps={NEVER}"
    variables: dict[str, Any] = KEEP_FREED_MEMORY | {"ROUNDEL_PROTECT": protect}
    with (
        tempfile.TemporaryDirectory() as folder,
        launched(Path(folder), RANKS, f"-np {RANKS} --min-np {RANKS}", *arguments, **variables) as launch,
    ):
        yield launch


@contextmanager
def torchrun(library: str, save_steps: int) -> Iterator[Launch]:
    script = [str(trainers.SCRIPT), library, *MODEL, "--resume", f"--save-steps={save_steps}"]
    # With its own store, a restart would find the addresses of the dead ranks.
    variables = trainers.environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **KEEP_FREED_MEMORY)
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={RANKS}", *script]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        launch = Launch(Path(folder))
        with subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log) as launch.process:
            try:
                yield launch
            finally:
                for each in {step.pid for step in steps_in(launch.log())[-2 * RANKS :]}:
                    subprocess.run(["kill", "-KILL", str(each)], capture_output=True)
                launch.process.terminate()


def cost(library: str, turns: int) -> str:
    """The share of a step that protection adds, with its standard error. The two jobs run in turns."""
    with roundel(library) as protected, roundel(library, protect="0") as plain:
        jobs = [(each, each.until_training(RANKS, SETTLING_STEPS)) for each in (protected, plain)]
        means: list[list[float]] = [[], []]
        for _ in range(turns):
            for (launch, ranks), (_, others), found in zip(jobs, jobs[::-1], means, strict=True):
                for step, number in [
                    *((each, signal.SIGSTOP) for each in others),
                    *((each, signal.SIGCONT) for each in ranks),
                ]:
                    os.kill(step.pid, number)
                began = time.monotonic()
                time.sleep(TURN_SECONDS)
                ended = time.monotonic()
                for step in ranks:
                    os.kill(step.pid, signal.SIGSTOP)
                taken = gaps([each for each in steps_of(launch) if began + 0.2 < each.time < ended])
                found.append(sum(taken) / len(taken))
    shares = [own / plain - 1 for own, plain in zip(*means, strict=True)]
    return f"{mean(shares):+.1%} ± {stdev(shares) / turns**0.5:.1%} of {median(means[1]) * 1e3:.0f} ms"


def steps_between_saves(library: str) -> tuple[int, float]:
    """So many that the trainer's own checkpoints cost as much as our snapshots, and the seconds of one."""
    with torchrun(library, 10) as launch:
        launch.until_training(RANKS, 62)
        taken = gaps(steps_of(launch))
    step = median(taken)
    return max(1, round((median(taken[9::10]) - step) / step / TIME_SHARE)), step


def _loss_after(launch: Launch, old_pid: int, killed_at: float | None, step_seconds: float) -> Loss:
    """With notice, the time counts from the last step."""
    last = [each for each in steps_of(launch) if each.pid == old_pid][-1]
    further = eventually(
        "a new step", lambda: [each for each in steps_of(launch) if each.number > last.number]
    )
    first = next(each for each in steps_of(launch) if each.time > last.time)
    return Loss(
        until_next_step=first.time - (killed_at or last.time),
        work=(last.number + 1 - first.number) * step_seconds,
        in_all=further[0].time - last.time - step_seconds,
    )


def lose(launch: Launch, faults: int, spread: float, is_notice: bool = False) -> list[Loss]:
    """The faults come evenly through `spread` seconds after a restart, so that no timing is favoured."""
    losses, earlier = [], steps_in(launch.log())
    running = {each.rank: each.pid for each in earlier}
    past = [each for each in earlier if each.pid not in running.values()]
    for number in range(faults):
        ranks = launch.until_training(RANKS, 10, past)
        past += ranks
        time.sleep(spread * (1 + (number + 0.5) / faults))
        step_seconds, struck = median(gaps(steps_of(launch)[-10:])), time.monotonic()
        if is_notice:
            launch.offer([*launch.hosts[1:], launch.hosts[-1] + 1])
        else:
            os.kill(ranks[number % RANKS].pid, signal.SIGKILL)
        launch.until_training(RANKS, 1, past)
        losses.append(_loss_after(launch, ranks[0].pid, None if is_notice else struck, step_seconds))
    return losses


def measure(library: str, faults: int, turns: int) -> list[dict[str, str]]:
    added = cost(library, turns)
    save_steps, step_seconds = steps_between_saves(library)
    with roundel(library) as launch:
        launch.until_training(RANKS, SETTLING_STEPS)
        ours, noticed = lose(launch, faults, 1), lose(launch, 1, 1, is_notice=True)
    with torchrun(library, save_steps) as launch:
        theirs = lose(launch, faults, save_steps * step_seconds)
    rows = {
        "Roundel, `kill -9`": (ours, added),
        "torchrun, `kill -9`": (theirs, f"a save in {save_steps} steps"),
        "Roundel, notice and a new host": (noticed, ""),
    }
    return [
        {
            library: title,
            "to the next step, s": f"{median(each.until_next_step for each in losses):.2f}",
            "work lost, s": f"{median(each.work for each in losses):.2f}",
            "at most": f"{max(each.work for each in losses):.2f}",
            "lost in all, s": f"{median(each.in_all for each in losses):.2f}",
            "while nothing fails": spent,
        }
        for title, (losses, spent) in rows.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trainers", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run briefly, and publish nothing")
    options = parser.parse_args()
    faults, turns = (1, 2) if options.smoke else (5, 41)
    text = "\n\n".join(table(measure(library, faults, turns)) for library in trainers.LIBRARIES)
    print(text)
    if not options.smoke:
        publish(REPOSITORY / "docs/performance.md", "trainers", text)


if __name__ == "__main__":
    main()
