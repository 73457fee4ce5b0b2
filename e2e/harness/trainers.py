"""Runs of `stock_trainer.py` under horovodrun, calm and disturbed."""

import json
import os
import random
import re
import signal
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from harness.cluster import REPOSITORY, eventually
from harness.elastic_launch import ElasticLaunch

SCRIPT = REPOSITORY / "e2e/cluster/stock_trainer.py"
LIBRARIES = "transformers", "lightning"
WARM = "the start is warm"
# With three ranks, an epoch has this many steps.
STEPS_PER_EPOCH = 6


class Fault(Enum):
    KILL = auto()
    EVICTION = auto()
    TOTAL_LOSS = auto()


class Step(NamedTuple):
    number: int
    size: int
    pid: int
    rank: int
    time: float
    samples: list[int]


def steps_in(log: str) -> list[Step]:
    found = re.findall(r"step (\d+) of (\d+) pid (\d+) rank (\d+) at (\S+) samples (\[.*\])", log)
    return [Step(*map(json.loads, each)) for each in found]


def samples_by_step(log: str) -> dict[int, list[int]]:
    """Those of all ranks, from the last time that each step was taken."""
    ranks: dict[int, dict[int, Step]] = {}
    for step in steps_in(log):
        ranks.setdefault(step.number, {})[step.rank] = step
    return {
        number: sorted(sample for rank in range(taken[0].size) for sample in taken[rank].samples)
        for number, taken in ranks.items()
    }


def seeded_faults(count: int) -> list[tuple[Fault, int]]:
    """Each with its rank. Rank 0 is the first victim of each kind, and the total loss comes half-way."""
    chance = random.Random(count)
    faults = [(Fault.KILL, 0), (Fault.EVICTION, 0)]
    faults += [
        (chance.choice([Fault.KILL] * 3 + [Fault.EVICTION]), chance.randrange(3)) for _ in range(count - 3)
    ]
    faults.insert(max(2, count // 2), (Fault.TOTAL_LOSS, 0))
    return faults


def environment(**variables: str) -> dict[str, str]:
    libraries = Path(os.environ["ROUNDEL_TOOLS"], "trainers")
    assert libraries.exists(), "run e2e/tools trainers"
    path = os.pathsep.join(filter(None, [str(libraries), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables


class Launch(ElasticLaunch):
    def until_training(self, size: int, steps: int = 1, but_not: Sequence[Step] = ()) -> list[Step]:
        """Waits for so many steps of other processes than those of `but_not`. Gives the last of each rank."""
        old = {each.pid for each in but_not}

        def probe() -> list[Step] | None:
            assert self.process.poll() is None, "The job has ended."
            new = [each for each in steps_in(self.log()) if each.pid not in old and each.size == size]
            last = {each.rank: each for each in new}
            return (
                [last[rank] for rank in range(size)]
                if len(new) >= size * steps and len(last) == size
                else None
            )

        return eventually(f"{steps} steps on {size} ranks", probe, 240)

    def finish(self) -> dict[str, Any]:
        (self.folder / "output").mkdir(exist_ok=True)
        (self.folder / "output/hurry").touch()
        assert self.process.wait(600) == 0
        result: dict[str, Any] = json.loads((self.folder / "output/result.json").read_text())
        return result


def launched(
    folder: Path,
    hosts: int,
    flags: str,
    *arguments: str,
    slots: int = 1,
    python: str = "python",
    script: Path = SCRIPT,
    **variables: str,
) -> AbstractContextManager[Launch]:
    launch = Launch(folder)
    launch.offer(range(1, hosts + 1), slots)
    return launch.running([*flags.split(), python, str(script), *arguments], environment(**variables))


def calm_run(folder: Path, ranks: int, *arguments: str, **variables: Any) -> tuple[dict[str, Any], str]:
    """Its result and its log. Unless `variables` say otherwise, Roundel has no part in its training."""
    settings: dict[str, Any] = {"ROUNDEL_PROTECT": "0"} | variables
    with launched(folder, ranks, f"-np {ranks}", *arguments, **settings) as launch:
        return launch.finish(), launch.log()


def require_same_result(found: dict[str, Any], calm: dict[str, Any]) -> None:
    assert found["weights"] == calm["weights"] and found["digest"] == calm["digest"]
    assert found["logs"] == calm["logs"]


def require_calm_bits_through_faults(
    folder: Path, count: int, *arguments: str, **calm_variables: str
) -> None:
    """Three hosts go through seeded kills and evictions, and once all are lost with their launcher."""
    arguments = *arguments, f"--epochs={2 * count + 1}"
    calm, _ = calm_run(folder / "calm", 3, *arguments, **calm_variables)
    saving: dict[str, Any] = {
        "ROUNDEL_CHECKPOINT": "runs",
        "ROUNDEL_RUN_ID": "run",
        "ROUNDEL_CHECKPOINT_INTERVAL": "1",
    }
    chance, faults = random.Random(count), seeded_faults(count)
    past, noticed = list[Step](), list[Step]()
    for is_last_launch in False, True:
        with launched(
            folder / "stormy", 3, "-np 3 --min-np 3", *arguments, "--pause=0.25", **saving
        ) as launch:
            while True:
                ranks = launch.until_training(3, chance.randint(2, 5), past)
                past += ranks
                if not faults:
                    break
                fault, victim = faults.pop(0)
                time.sleep(chance.uniform(0, 0.25))
                if fault is Fault.TOTAL_LOSS:
                    eventually("a checkpoint", lambda: any(launch.folder.glob("runs/run/step-*.json")))
                    break
                if fault is Fault.KILL:
                    os.kill(ranks[victim].pid, signal.SIGKILL)
                else:
                    noticed.append(ranks[victim])
                    launch.offer([*launch.hosts[:victim], *launch.hosts[victim + 1 :], launch.hosts[-1] + 1])
            if is_last_launch:
                found = launch.finish()
        # The killed writer's lease would hold the next launch up for 15 s.
        (launch.folder / "runs/run/lease").unlink(missing_ok=True)
    require_same_result(found, calm)
    for each in noticed:
        require_no_step_lost(steps_in(launch.log()), each)
    assert len(re.findall(r"roundel: resumed from step [1-9]", launch.log())) == count
    # A kill restarts three ranks on their hosts, and an eviction two.
    kinds = [fault for fault, _ in seeded_faults(count)]
    assert launch.log().count(WARM) == 3 * kinds.count(Fault.KILL) + 2 * kinds.count(Fault.EVICTION)
    assert "Traceback" not in launch.log()
    assert (launch.folder / f"runs/run/step-{(2 * count + 1) * STEPS_PER_EPOCH:012}.json").exists()


def require_no_step_lost(steps: list[Step], old: Step) -> None:
    """`old` is of a process that has had notice, or whose peer has."""
    last = max(index for index, each in enumerate(steps) if (each.pid, each.rank) == (old.pid, old.rank))
    following = next(each for each in steps[last + 1 :] if each.rank == old.rank)
    assert following.number == steps[last].number + 1, "A notice has cost a step."
