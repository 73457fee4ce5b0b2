"""Train the spot example twice on the lab, calmly and through seeded faults, and compare."""

import argparse
import random
import statistics
import sys
import threading
import time
from pathlib import Path

import torch

from harness import examples, manifests
from harness.cluster import REPOSITORY, CommandFailed, Manifest, Namespace, scratch_namespace
from harness.job import Job
from storm import faults, usage
from storm.plot import Sample, draw

RUN_TIMEOUT = 3600
# The faults that a process meets before its usage counts, since its first recovery allocates.
WARM_UP_FAULTS = 3
# Of the weights, relative to their length. Ranks of another number add gradients in another order.
MAX_DISTANCE = 1e-6
MAX_GROWTH = usage.Usage(mebibytes=24, threads=2, descriptors=3)


def submit(namespace: Namespace, epochs: int) -> Job:
    objects = examples.load(namespace, "spot")
    job = manifests.with_router(objects["HorovodJob"])
    manifests.pod_spec(job)["containers"][0]["command"] += ["--epochs", str(epochs), "--float64"]
    manifests.pod_spec(job)["shareProcessNamespace"] = True
    killed = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [137]}}
    job["spec"] |= {"backoffLimit": 0, "podFailurePolicy": {"rules": [killed]}}
    namespace.apply(*objects.values())
    return Job(namespace, "spot")


def final_weights(job: Job) -> torch.Tensor:
    saved = torch.load(examples.lab_volume(job) / job.status()["runId"] / "logs/model.pt")
    return torch.cat([each.flatten() for each in saved.values()])


def training_members(status: Manifest) -> list[Manifest]:
    membership = status.get("membership", {})
    has_stepped = status.get("progress", {}).get("membership") == membership.get("number")
    return membership.get("members", []) if status["phase"] == "Running" and has_stepped else []


class Storm:
    def __init__(self, job: Job, seed: int) -> None:
        self.job = job
        self.samples: list[Sample] = []
        self.faults: list[tuple[float, str]] = []
        self.longest_drops: dict[str, float] = {}
        self.recoveries: list[float] = []
        # One list for each stretch between total losses.
        self.usages: list[list[dict[str, usage.Usage]]] = [[]]
        self._random = random.Random(seed)
        self._started = time.monotonic()

    def watch(self) -> None:
        while (status := self.job.status())["phase"] not in ("Complete", "Failed"):
            step = status.get("progress", {}).get("step", 0)
            self.samples.append(Sample(time.monotonic() - self._started, len(training_members(status)), step))
            recovery = status.get("progress", {}).get("lastRecoverySeconds")
            if recovery is not None and [recovery] != self.recoveries[-1:]:
                self.recoveries.append(recovery)
            time.sleep(0.5)

    def inject_faults(self, count: int) -> None:
        """One worker is spared between total losses, so that its usage can be followed."""
        # The edit comes first, since the faults make the job avoid a node, where a successor would not join.
        self.job.until("a step", training_members)
        self.faults.append((time.monotonic() - self._started, faults.edit_on_a_full_pool.__name__))
        faults.edit_on_a_full_pool(self.job)
        kinds = self._random.choices(list(faults.OF_ONE_WORKER), list(faults.OF_ONE_WORKER.values()), k=count)
        spared: Manifest = {}
        for number, fault in enumerate(kinds, 1):
            members = training_members(
                self.job.until("a victim", lambda status: len(training_members(status)) > 1)
            )
            spared = next((member for member in members if member["pod"] == spared.get("pod")), members[-1])
            pause = self._random.uniform(0.5, 2)
            self.usages[-1].append(usage.measure(spared["pod"].rsplit("-", 2)[0], pause))
            victims = [member for member in members if member != spared]
            if fault is faults.reclaim_node:
                elsewhere = [victim for victim in victims if victim["node"] != spared["node"]]
                fault, victims = (fault, elsewhere) if elsewhere else (faults.evict, victims)
            victim = victims[int(self._random.random() * len(victims))]
            is_total = number == count // 2
            name = faults.lose_every_pod.__name__ if is_total else fault.__name__
            self.faults.append((time.monotonic() - self._started, name))
            print(f"{self.faults[-1][0]:5.0f} s  fault {number}: {name} {'' if is_total else victim['pod']}")
            if is_total:
                with faults.broken_store(self.job):
                    faults.lose_every_pod(self.job)
                    self.job.until(
                        "the wait", lambda status: "Waiting to" in status["checkpoint"].get("problem", "")
                    )
                self.usages.append([])
            else:
                fault(self.job, victim["pod"])
            self._await_loss(victim)
            took = time.monotonic() - self._started - self.faults[-1][0]
            if not is_total:
                self.longest_drops[name] = max(took, self.longest_drops.get(name, 0))

    def losses(self, status: Manifest) -> list[str]:
        """Takes the status of the finished job."""
        found = []
        if status["restarts"] != 1 or not status["checkpoint"].get("resumedStep"):
            found.append("The job did not restart exactly once, from a checkpoint.")
        if status["checkpoint"]["step"] != status["progress"]["step"]:
            found.append("Its last step is not stored.")
        return found

    def _await_loss(self, member: Manifest) -> None:
        self.job.until("the fault to tell", lambda status: member["pod"] not in faults.member_pods(status))

    def leaks(self) -> list[str]:
        """Compares the first and the last third of each stretch, by their medians."""
        found = []
        for stretch in (each[WARM_UP_FAULTS:] for each in self.usages):
            third = len(stretch) // 3
            for process in ["operator", "agent", "trainer"]:
                for index, measure in enumerate(usage.Usage._fields):
                    early, late = (
                        statistics.median(each[process][index] for each in part)
                        for part in (stretch[:third], stretch[-third:])
                    )
                    print(f"{process} {measure}: from {early:.4g} to {late:.4g}")
                    if late - early > MAX_GROWTH[index]:
                        found.append(f"The {measure} of the {process} grew from {early:.0f} to {late:.0f}.")
        return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m storm", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50, choices=range(14, 1001), metavar="N")
    parser.add_argument("--epochs", type=int, default=40, help="enough to outlast the faults")
    parser.add_argument("--plot", type=Path, default=REPOSITORY / "docs/storm.svg")
    options = parser.parse_args()
    with scratch_namespace("roundel-storm") as namespace:
        storm = Storm(submit(namespace, options.epochs), options.seed)
        threading.Thread(target=storm.watch, daemon=True).start()
        storm.inject_faults(options.faults)
        status = storm.job.until_phase("Complete", RUN_TIMEOUT)
        stormy, stormy_weights = examples.final_accuracy(storm.job), final_weights(storm.job)
    draw(storm.samples, storm.faults, options.plot)
    problems = storm.losses(status) + storm.leaks()
    for name, seconds in sorted(storm.longest_drops.items()):
        print(f"{name}: the worker was out of the membership within {seconds:.1f} s")
    print(f"The median of {len(storm.recoveries)} recoveries is {statistics.median(storm.recoveries):.2f} s.")
    print(f"In the storm: {stormy}% test accuracy. Restarts: {status['restarts']}. {status['progress']}")
    with scratch_namespace("roundel-calm") as namespace:
        job = submit(namespace, options.epochs)
        status = job.until_phase("Complete", RUN_TIMEOUT)
        calm, calm_weights = examples.final_accuracy(job), final_weights(job)
    print(f"In the calm: {calm}% test accuracy. {status['progress']}")
    distance = float((stormy_weights - calm_weights).norm() / calm_weights.norm())
    print(f"The distance between the two runs' weights is {distance:.1e} of their length.")
    if not distance <= MAX_DISTANCE:
        problems.append("The storm has changed the result by more than rounding.")
    if problems:
        raise CommandFailed(" ".join(problems))


if __name__ == "__main__":
    try:
        main()
    except (CommandFailed, TimeoutError) as error:
        sys.exit(f"The storm failed. {error}")
