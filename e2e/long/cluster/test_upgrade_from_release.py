"""Jobs that the last release started go on under today's chart. The lab must have that release's image."""

import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

from harness import cluster, manifests
from harness.chart import CHART
from harness.cluster import OPERATOR_NAMESPACE, Namespace, eventually, run
from harness.job import Job
from harness.script_job import script_job

pytestmark = pytest.mark.timeout(900)

RELEASE = Path(os.environ["ROUNDEL_LAB_RELEASE"])
RELEASED_IMAGE, TODAYS_IMAGE = "lab.local/roundel-released", "lab.local/roundel"
OPERATOR = Namespace(OPERATOR_NAMESPACE)


def install(chart, image):
    values = f"--set=image.repository={image},image.tag=1"
    run(
        "helm",
        "upgrade",
        "roundel",
        str(chart),
        "--install",
        f"--namespace={OPERATOR.name}",
        values,
        "--wait",
    )

    def has_taken_over():
        pods = OPERATOR.get("pods")["items"]
        images = {pod["spec"]["containers"][0]["image"] for pod in pods}
        return images == {f"{image}:1"} and cluster.leader(OPERATOR) in [
            pod["metadata"]["name"] for pod in pods
        ]

    eventually(f"{image} to lead", has_taken_over)


@pytest.fixture
def namespace():
    run("helm", "uninstall", "roundel", f"--namespace={OPERATOR.name}", "--wait")
    run("kubectl", "delete", "crd", "horovodjobs.roundel.dev")
    install(RELEASE / "charts/roundel", RELEASED_IMAGE)
    with cluster.scratch_namespace("roundel-upgrade") as namespace:
        yield namespace
        print(namespace.kubectl("get", "hvd,pods,events", "--output=wide"))


def pod_names(job):
    pods = sorted(job.pods(), key=lambda pod: pod["spec"]["hostname"])
    return [pod["metadata"]["name"] for pod in pods]


def steps(job, pod):
    log = job.namespace.kubectl("logs", pod)
    return [(int(step), int(size)) for step, size in re.findall(r"step (\d+) of (\d+)", log)]


def until_training(job, pod, size):
    before = len(steps(job, pod))
    eventually(
        f"steps on {size} ranks", lambda: [each[1] for each in steps(job, pod)[before:][-3:]] == [size] * 3
    )


def test_an_elastic_job_loses_no_work_and_a_finished_one_stays_as_it_is(namespace):
    namespace.apply(manifests.job("done", ["true"]))
    done = Job(namespace, "done")
    finished = done.until_phase("Complete")
    trainer = (RELEASE / "e2e/cluster/elastic_trainer.py").read_bytes()
    namespace.apply(*script_job("net", trainer, [], replicas=2, minReplicas=1, backoffLimit=0))
    job = Job(namespace, "net")
    before = job.until("a step", lambda status: status.get("progress", {}).get("step"))
    eventually("both pods", lambda: [pod["status"]["phase"] for pod in job.pods()] == ["Running"] * 2)
    first, second = pod_names(job)
    until_training(job, second, 2)

    install(CHART, TODAYS_IMAGE)
    reached = job.status()["progress"]["step"]
    job.until("news from rank 0", lambda status: status["progress"]["step"] > reached)
    assert pod_names(job) == [first, second]

    namespace.kubectl("scale", "hvd/net", "--replicas=3")
    until_training(job, second, 3)
    namespace.kubectl("delete", "pod", first)
    eventually("rank 0 to leave", lambda: "reset to rank 0 of" in namespace.kubectl("logs", second))
    until_training(job, second, 3)
    runtimes = {pod["spec"]["initContainers"][0]["image"] for pod in job.pods()}
    assert runtimes == {f"{RELEASED_IMAGE}:1"}, "a job keeps the runtime that it started with"

    namespace.kubectl("exec", second, "--container=train", "--", "touch", "/dev/shm/finish")
    after = job.until_phase("Complete")
    assert all(later == earlier + 1 for (earlier, _), (later, _) in pairwise(steps(job, second)))
    assert steps(job, second)[0][0] == 1
    assert (after["restarts"], after["failures"], after["progress"]["stepsLost"]) == (0, 0, 0)
    assert (after["runId"], after["startTime"]) == (before["runId"], before["startTime"])
    kept = ["phase", "message", "startTime", "completionTime", "restarts", "runId"]
    assert [done.status()[field] for field in kept] == [finished[field] for field in kept]
