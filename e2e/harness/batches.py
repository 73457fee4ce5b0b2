"""Runs of `batches_trainer.py`, calm and disturbed, under horovodrun."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from harness.cluster import REPOSITORY, eventually
from harness.elastic_launch import ElasticLaunch

TRAINER = REPOSITORY / "e2e/cluster/batches_trainer.py"
# The step from which each size is to hold. Each lies two steps after a commit.
SIZES = [[0, 4], [8, 2], [17, 3], [26, 1], [35, 4]]
LAST_COMMIT_ON_ONE_RANK = 33
_KILL_PLACES = "micro-batch", "backward", "accumulated", "stepped", "commit"


def result_in(log: str) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(re.findall(r"result (.*)", log)[-1])
    return result


def require_close_to_one_calm_rank(log: str, *arguments: str) -> None:
    calm = subprocess.run([sys.executable, TRAINER, *arguments], capture_output=True, text=True)
    assert calm.returncode == 0, calm.stderr
    expected, found = result_in(calm.stdout), result_in(log)
    assert expected["losses"][-1] < expected["losses"][0]
    for name in "weights", "losses":
        distance = max(abs(one - other) for one, other in zip(expected[name], found[name], strict=True))
        assert distance < 1e-9, f"The {name} are {distance} from the calm run's."


class Launch(ElasticLaunch):
    def until(self, words: str, times: int) -> None:
        def is_there() -> bool:
            assert self.process.poll() is None, f"The job ended before {words!r}."
            return self.log().count(words) >= times

        eventually(words, is_there, 240)

    def living_ranks(self) -> list[int]:
        """The processes' ids, in the order of the ranks that they started as."""
        started = re.findall(r"\[(\d+)\]<stdout>:pid (\d+)", self.log())
        return [int(pid) for _, pid in sorted(started) if _is_alive(int(pid))]

    def finish(self) -> str:
        assert self.process.wait(600) == 0
        loaders = re.findall(r"loader (\d+) of (\d+)", self.log())
        # Each process keeps its two loader workers through all changes, and none outlives it.
        parents = [parent for _, parent in loaders]
        assert parents and max(map(parents.count, parents)) == 2
        eventually("the loaders' end", lambda: not any(_is_alive(int(pid)) for pid, _ in loaders))
        return self.log()


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def launched(
    folder: Path, ranks: int, flags: str, *arguments: str, **variables: str
) -> AbstractContextManager[Launch]:
    launch = Launch(folder)
    (folder / "log").unlink(missing_ok=True)
    launch.offer(range(1, ranks + 1))
    command = ["-np", str(ranks), *flags.split(), sys.executable, str(TRAINER), *arguments]
    return launch.running(command, os.environ | variables)


def through_all_sizes(folder: Path, *arguments: str) -> str:
    """Goes through `SIZES` by kills, a join and the loss of every worker. Returns the log."""
    import horovod.torch as hvd

    arguments = *arguments, f"--sizes={SIZES}"
    saving = {
        "ROUNDEL_CHECKPOINT": str(folder / "saved"),
        "ROUNDEL_RUN_ID": "run",
        "ROUNDEL_CHECKPOINT_INTERVAL": "1",
    }
    with launched(folder, 4, "--min-np 1", *arguments, **saving) as launch:
        # They go one by one, since of hosts that fail together only the first is left out for good.
        for size in 4, 3:
            launch.until(f"waiting at step 8 on {size}", size)
            os.kill(launch.living_ranks()[4 - size], signal.SIGKILL)
        launch.until("waiting at step 17 on 2", 2)
        before = launch.living_ranks()
        launch.offer([1, 2, 3, 4, 5])
        # Only the one that joined is left.
        for size, pid in zip((3, 2), before, strict=True):
            launch.until(f"waiting at step 26 on {size}", size)
            os.kill(pid, signal.SIGKILL)
        launch.until("waiting at step 35 on 1", 1)
        run = folder / "saved/run"
        eventually(
            "a checkpoint of the last commit",
            lambda: (
                any(run.glob(f"step-{LAST_COMMIT_ON_ONE_RANK:012}*"))
                and hvd.elastic.load_checkpoint(run)["batches"]["step"] == LAST_COMMIT_ON_ONE_RANK
            ),
        )
        (last,) = launch.living_ranks()
        os.kill(last, signal.SIGKILL)
        assert launch.process.wait(120) != 0
        first = launch.log()
    # The killed writer's lease would hold the next launch up for 15 s.
    (run / "lease").unlink()
    with launched(folder, 4, "--min-np 1", *arguments, **saving) as launch:
        log = first + launch.finish()
    assert re.findall(r"step (\d+) of", launch.log())[0] == str(LAST_COMMIT_ON_ONE_RANK)
    assert all(f"step {step} of {size}" in log for step, size in SIZES)
    return log


def require_calm_bits_through_kills(folder: Path, count: int) -> None:
    """Three ranks train in float32 with 6 MiB of gradients. Each kill hits a seeded rank and place."""
    chance = random.Random(count)
    kills = []
    for number in range(count):
        place = _KILL_PLACES[(number + 1) % len(_KILL_PLACES)]
        # Every third step ends with a commit.
        step = 3 * number + (2 if place == "commit" else chance.randrange(3))
        kills.append([step, chance.randrange(3), place])
    arguments = "--dtype=float32", "--width=1024", f"--epochs={count * 3 // 5 + 1}", "--even"
    flags = "--min-np 3 --blacklist-cooldown-range 1 1"
    with launched(folder / "calm", 3, flags, *arguments) as launch:
        calm = result_in(launch.finish())
    with launched(folder / "disturbed", 3, flags, *arguments, f"--kills={json.dumps(kills)}") as launch:
        disturbed = result_in(launch.finish())
    assert len([*launch.folder.glob("killed-*")]) == count
    assert (disturbed["losses"], disturbed["digest"]) == (calm["losses"], calm["digest"])
