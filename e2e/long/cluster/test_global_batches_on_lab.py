"""A job that loses and gains pods is the same experiment as one calm process."""

import pytest

from harness import batches, manifests
from harness.cluster import CommandFailed, eventually
from harness.job import Job
from harness.script_job import script_job

pytestmark = pytest.mark.timeout(900)


def members(job):
    """Their pods, by rank."""
    return [member["pod"] for member in job.status().get("membership", {}).get("members", [])]


def until_waiting(job, step, size):
    """The trainer stops at each of its steps until the test has changed the size."""

    def are_all_waiting():
        pods = members(job)
        try:
            logs = [job.namespace.kubectl("logs", pod) for pod in pods]
        except CommandFailed:
            # A member may be gone already, or not yet known to the API server as started.
            return None
        return len(pods) == size and all(f"waiting at step {step} on {size}" in log for log in logs) and pods

    return eventually(f"{size} ranks at step {step}", are_all_waiting, 240)


def kill(namespace, pods):
    """No replacement can start until `grow`."""
    namespace.limit_pods("none", 0)
    namespace.kubectl("delete", "pod", *pods, "--force", "--grace-period=0")


def grow(namespace, replicas):
    namespace.kubectl("scale", "hvd/net", f"--replicas={replicas}")
    namespace.kubectl("delete", "quota", "none")


@pytest.mark.parametrize("arguments", [[], ["--streamed"]], ids=["map-style", "streamed"])
def test_a_job_ends_where_one_calm_rank_ends_through_4_2_3_1_and_4_workers(namespace, arguments):
    code, manifest = script_job(
        "net",
        batches.TRAINER.read_bytes(),
        [*arguments, f"--sizes={batches.SIZES}"],
        replicas=4,
        minReplicas=1,
        maxReplicas=4,
        backoffLimit=6,
        checkpoint={"volume": "saved", "intervalSeconds": 1},
    )
    volume = {"name": "saved", "persistentVolumeClaim": {"claimName": "saved"}}
    manifests.pod_spec(manifest)["volumes"].append(volume)
    namespace.apply(manifests.shared_claim("saved"), code, manifest)
    job = Job(namespace, "net")
    job.until_phase("Running")

    kill(namespace, until_waiting(job, 8, 4)[::2])
    survivors = until_waiting(job, 17, 2)
    grow(namespace, 3)
    until_waiting(job, 26, 3)
    kill(namespace, survivors)
    last = until_waiting(job, 35, 1)
    job.until(
        "a checkpoint of the last commit",
        lambda status: status["checkpoint"].get("step") == batches.LAST_COMMIT_ON_ONE_RANK,
    )
    namespace.kubectl("delete", "pod", *last, "--force", "--grace-period=0")
    job.until_phase("Restarting")
    grow(namespace, 4)

    status = job.until_phase("Complete", 300)
    assert status["checkpoint"]["resumedStep"] == batches.LAST_COMMIT_ON_ONE_RANK
    log = namespace.kubectl("logs", members(job)[0])
    assert "step 35 of 4" in log
    batches.require_close_to_one_calm_rank(log, *arguments)
