"""Runs of `stock_trainer.py` as a job on the lab."""

import json
import random
import time
from pathlib import Path
from typing import Any

from harness import examples, manifests, trainers
from harness.cluster import CommandFailed, Manifest, Namespace, eventually
from harness.job import Job
from harness.script_job import script_job
from harness.trainers import Fault, Step


class TrainerJob(Job):
    def __init__(self, namespace: Namespace, *arguments: str, **spec: object) -> None:
        super().__init__(namespace, "net")
        killed = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [137]}}
        spec |= {"backoffLimit": 0, "podFailurePolicy": {"rules": [killed]}}
        code, job = script_job(
            "net", trainers.SCRIPT.read_bytes(), [*arguments, "--folder=/net/output"], **spec
        )
        manifests.with_lab_packages(job, "trainers")
        manifests.pod_spec(job)["volumes"].append(
            {"name": "net", "persistentVolumeClaim": {"claimName": "net"}}
        )
        manifests.pod_spec(job)["containers"][0]["volumeMounts"].append({"name": "net", "mountPath": "/net"})
        namespace.apply(manifests.shared_claim("net"), code, job)
        self._attempt = 0

    def condition(self, kind: str) -> Manifest:
        status = self.until(
            kind, lambda status: any(each["type"] == kind for each in status["conditions"]), 240
        )
        return dict(next(each for each in status["conditions"] if each["type"] == kind))

    def until_training(self, size: int, steps: int = 1) -> list[tuple[str, list[Step]]]:
        """Waits for a later attempt than the last time. Gives each rank's pod, and its steps in it."""

        def probe() -> list[tuple[str, list[Step]]] | None:
            status = self.status()
            assert status.get("phase") not in ("Complete", "Failed"), status
            pods = [member["pod"] for member in status.get("membership", {}).get("members", [])]
            if len(pods) != size or (attempt := status["restarts"] + 1) <= self._attempt:
                return None
            try:
                logs = [
                    self.namespace.kubectl("logs", pod).partition(f"attempt {attempt}\n")[2] for pod in pods
                ]
            except CommandFailed:
                return None
            if any(len(trainers.steps_in(log)) < steps for log in logs):
                return None
            self._attempt = attempt
            return [(pod, trainers.steps_in(log)) for pod, log in zip(pods, logs, strict=True)]

        return eventually(f"{steps} steps on {size} ranks", probe, 300)

    def finish(self) -> dict[str, Any]:
        folder = examples.lab_volume(self) / "output"
        (folder / "hurry").touch()
        self.until_phase("Complete", 300)
        result: dict[str, Any] = json.loads((folder / "result.json").read_text())
        return result


def require_calm_bits_through_faults(namespace: Namespace, folder: Path, count: int, library: str) -> None:
    """Three pods go through seeded kills and evictions, and once all are deleted without notice."""
    arguments = library, f"--epochs={4 * count + 2}"
    calm, _ = trainers.calm_run(folder, 3, *arguments)
    saving = {"volume": "net", "intervalSeconds": 1}
    job = TrainerJob(namespace, *arguments, "--pause=0.25", replicas=3, checkpoint=saving)
    chance, ranks = random.Random(count), job.until_training(3, 2)
    assert job.condition("Protected")["status"] == "True"
    for fault, victim in trainers.seeded_faults(count):
        (pod, steps), lost = ranks[victim], job.status()["progress"]["stepsLost"]
        time.sleep(chance.uniform(0, 0.25))
        if fault is Fault.KILL:
            namespace.kubectl("exec", pod, "--", "kill", "-KILL", str(steps[0].pid))
        elif fault is Fault.EVICTION:
            namespace.kubectl("delete", "pod", pod, "--wait=false")
        else:
            job.until("a checkpoint", lambda status: status["checkpoint"].get("step"))
            namespace.kubectl("delete", "pod", *dict(ranks), "--force", "--grace-period=0")
        before, ranks = dict(ranks), job.until_training(3, chance.randint(2, 4))
        # After three kills on one node, the job replaces all its pods there.
        for survivor in before.keys() & dict(ranks):
            log = namespace.kubectl("logs", survivor)
            assert trainers.WARM in log.rpartition("roundel: starting rank")[2]
            if fault is Fault.EVICTION:
                trainers.require_no_step_lost(
                    [each._replace(rank=0) for each in trainers.steps_in(log)],
                    before[survivor][0]._replace(rank=0),
                )
        assert fault is not Fault.EVICTION or job.status()["progress"]["stepsLost"] == lost
    trainers.require_same_result(job.finish(), calm)
    status = job.status()
    assert (status["restarts"], status["failures"]) == (count, 0) and 0 < status["progress"]["goodput"] < 1
    assert (
        status["checkpoint"]["step"]
        == status["progress"]["step"]
        == (4 * count + 2) * trainers.STEPS_PER_EPOCH
    )
