"""Measure recovery beside torchrun, and what joins, commits and checkpoints cost."""

import argparse
import io
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import horovod.torch as hvd
import torch

from bench.elastic_run import Run, roundel, torchrun
from harness.s3 import BUCKET, S3

RANKS = 3
KILLS_PER_TURN = 5


def seconds(call: Callable[[], object]) -> float:
    started = time.monotonic()
    call()
    return time.monotonic() - started


def row(*cells: object) -> None:
    print(
        f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in cells)} |",
        flush=True,
    )


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row("", *columns)
    row(*["---"] * (len(columns) + 1))


def recovery(kills: int) -> None:
    """The two take turns, and only one runs at a time."""
    victims, times = random.Random(0), {"Roundel": list[float](), "torchrun": list[float]()}
    for _ in range(-(-kills // KILLS_PER_TURN)):
        with roundel(RANKS) as run:
            times["Roundel"] += [
                run.recover(victims.randrange(RANKS), RANKS) for _ in range(min(kills, KILLS_PER_TURN))
            ]
        with torchrun(RANKS) as run:
            times["torchrun"].append(run.recover(victims.randrange(RANKS), RANKS))
    heading("From kill -9 to the next finished step, in seconds:", "kills", "median", "longest")
    for name, samples in times.items():
        row(name, len(samples), statistics.median(samples), max(samples))
    ours, theirs = map(statistics.median, times.values())
    print(f"\ntorchrun's median is {theirs / ours:.0f} times Roundel's.")


def stall(run: Run, start: float, end: float) -> float:
    """How much longer than usual rank 0's slowest step took."""
    gaps = [after["time"] - before["time"] for before, after in pairwise(run.of("step", start, end))]
    return float(max(gaps) - statistics.median(gaps))


def join(mebibytes: int, loading_seconds: int) -> None:
    with roundel(RANKS - 1, mebibytes) as run:
        (run.folder / "loading-seconds").write_text(str(loading_seconds))
        start = run.step(RANKS - 1)["time"]
        run.offer(RANKS)
        end = run.step(RANKS, after=run.step(RANKS)["time"])["time"]
        stalled, transfer = stall(run, start, end), 0.0
        if mebibytes:
            # The same bytes again, with nothing else going on.
            (run.folder / "loading-seconds").unlink()
            (run.folder / "time-transfer").touch()
            run.offer(RANKS - 1)
            run.step(RANKS - 1)
            left = time.monotonic()
            run.offer(RANKS)
            run.step(RANKS)
            transfer = max(
                event["seconds"]
                for event in run.events
                if event["event"] == "transfer" and event["time"] > left
            )
    row(f"{mebibytes} MiB" if mebibytes else "small", loading_seconds, stalled, transfer if mebibytes else "")


def warm_free_memory(mebibytes: int) -> None:
    """Writes and deletes a file, so that every timed save finds its page cache in memory that was just freed.

    On a virtual machine, writing to memory that has lain idle can take several times as long.
    """
    with tempfile.TemporaryFile() as file:
        file.writelines([bytes(1 << 20)] * mebibytes)


def checkpoint(name: str, mebibytes: int, location: str, peer_seconds: float) -> None:
    with roundel(
        1,
        mebibytes,
        ROUNDEL_CHECKPOINT=location,
        ROUNDEL_RUN_ID="run",
        ROUNDEL_CHECKPOINT_INTERVAL="5" if mebibytes > 256 else "1",
        ROUNDEL_CHECKPOINT_KEEP="1",
    ) as run:
        # The first checkpoint makes the commit allocate its second set of buffers.
        times = [time.monotonic()]
        for _ in range(2):
            times.append(run.step(1, after=times[-1] + (20 if mebibytes > 256 else 2))["time"])
        stalls = [stall(run, start, end) for start, end in pairwise(times)]
    with roundel(1, mebibytes, ROUNDEL_CHECKPOINT=location, ROUNDEL_RUN_ID="last") as run:
        warm_free_memory(mebibytes)
        (run.folder / "finish").touch()
        returned = run.until(lambda event: event["event"] == "returned")["time"]
        saved = returned - run.of("trained", 0, returned)[-1]["time"]
    loaded = seconds(lambda: hvd.elastic.load_checkpoint(f"{location}/last"))
    row(name, *stalls, saved, f"{peer_seconds / saved:.2f}", loaded)


def large_state(mebibytes: int) -> None:
    state = {index: torch.rand(8 << 20) for index in range(mebibytes // 32)}
    copies = {index: tensor.clone() for index, tensor in state.items()}
    plain = statistics.median(
        seconds(lambda: [copies[index].copy_(state[index]) for index in state]) for _ in range(9)
    )
    cloned = statistics.median(
        seconds(lambda: [tensor.clone() for tensor in state.values()]) for _ in range(5)
    )
    with roundel(1, mebibytes) as run:
        end = run.step(1, after=time.monotonic() + 3)["time"]
        commit = statistics.median(event["seconds"] for event in run.of("commit", 0, end))
    heading(
        f"A commit of {mebibytes} MiB, in seconds:",
        "commit()",
        "a bare copy",
        "a fresh copy, as Horovod makes",
    )
    row("one rank", commit, plain, cloned)

    with tempfile.TemporaryDirectory() as folder:

        def torch_save() -> None:
            with io.FileIO(Path(folder, "peer"), "w") as file:
                torch.save(state, file)
                os.fsync(file.fileno())

        warm_free_memory(mebibytes)
        peer = seconds(torch_save)
        columns = (
            "the first one's stall",
            "later ones' longest",
            "saving",
            "torch.save's time over that",
            "loading",
        )
        heading(f"A checkpoint of {mebibytes} MiB, in seconds:", *columns)
        checkpoint("folder", mebibytes, folder, peer)
        s3 = S3(Path(folder, "s3"))
        os.environ.update(s3.environment)
        with s3.running():
            checkpoint("MinIO on loopback", mebibytes, f"s3://{BUCKET}", peer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.elastic", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only check that everything runs")
    parser.add_argument("--only", choices=["recovery", "join", "state"])
    options = parser.parse_args()
    kills, mebibytes, loading_seconds = (1, 32, 1) if options.smoke else (50, 2048, 60)
    torch.set_num_threads(1)
    if options.only in (None, "recovery"):
        recovery(kills)
    if options.only in (None, "join"):
        heading(
            "A third rank joins, in seconds:",
            "its time to load data",
            "the others' stall",
            "state transfer alone",
        )
        join(0, loading_seconds)
        join(mebibytes, 0)
    if options.only in (None, "state"):
        large_state(mebibytes)


if __name__ == "__main__":
    main()
