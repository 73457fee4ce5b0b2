"""Jobs that go on in the same processes while workers come and go."""

import re
from itertools import pairwise
from pathlib import Path

import pytest

from harness import manifests
from harness.cluster import eventually
from harness.job import Job
from harness.script_job import script_job

TRAINER = Path(__file__).with_name("elastic_trainer.py").read_bytes()


class Training(Job):
    def steps(self, index):
        return [(int(step), int(size)) for step, size in re.findall(r"step (\d+) of (\d+)", self.log(index))]

    def until_training(self, index, size):
        """Waits until worker `index` has taken a few more steps at this size."""
        self.until_phase("Running")
        before = len(self.steps(index))
        eventually(
            f"steps on {size} ranks",
            lambda: [each[1] for each in self.steps(index)[before:][-3:]] == [size] * 3,
        )

    def repeated_steps(self, index):
        return sum(before - after + 1 for (before, _), (after, _) in pairwise(self.steps(index)))

    def signal(self, index, name):
        self.shell(index, f"kill -{name} {re.findall(r'pid (.+)', self.log(index))[-1]}")

    def finish(self, survivor):
        """The trainer itself checks the sampler's accounting."""
        self.shell(survivor, "touch /dev/shm/finish")
        status = self.until_phase("Complete")
        logs = [self.namespace.kubectl("logs", member["pod"]) for member in status["rendezvous"]["members"]]
        assert len({re.search(r"weights .*", log)[0] for log in logs}) == 1
        assert status["restarts"] == 0 and self.log(survivor).count("starting rank") == len(
            status["rendezvous"]["members"][0]["ports"]
        )
        return status


@pytest.fixture
def elastic(namespace):
    def elastic(replicas, least, backoff_limit=0, change=lambda job: job, **spec):
        code, job = script_job(
            "net", TRAINER, [], replicas=replicas, minReplicas=least, backoffLimit=backoff_limit, **spec
        )
        namespace.apply(code, change(job))
        training = Training(namespace, "net")
        training.until_training(0, replicas * spec.get("slotsPerWorker", 1))
        return training

    return elastic


def incidents(status):
    return [(incident["reason"], incident["rank"]) for incident in status["incidents"]]


def test_scaling_up_and_down_loses_no_step(namespace, elastic):
    job = elastic(1, least=1, slotsPerWorker=2)
    for replicas in [2, 1]:
        namespace.kubectl("scale", "hvd/net", f"--replicas={replicas}")
        job.until_training(0, 2 * replicas)
    status = job.finish(0)
    steps = [int(step) for step in re.findall(r"\[0\]<stdout>:step (\d+)", job.log(0))]
    assert steps == list(range(1, len(steps) + 1)) and "incidents" not in status
    assert "reset to rank 1 of 4" in job.log(0)
    assert sum(event.startswith("Resized") for event in job.events()) == 2


@pytest.mark.parametrize("replicas", [1, 3])
def test_rank_0_is_evicted_and_no_step_is_lost(namespace, elastic, replicas):
    job = elastic(replicas, least=1)
    doomed = job.pod_name(0)
    eviction = f'{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{doomed}"}}}}'
    with namespace.stream("logs", "--follow", doomed) as lines:
        next(lines)
        path = f"/api/v1/namespaces/{namespace.name}/pods/{doomed}/eviction"
        namespace.kubectl("create", "--raw", path, "-f", "-", stdin=eviction)
        last = max(int(step) for step in re.findall(r"step (\d+)", "".join(lines)))
    job.until_training(0, replicas)
    heir = replicas // 2
    assert incidents(job.finish(heir)) == [("WorkerLost", 0)]
    assert job.repeated_steps(heir) == 0 and job.steps(heir)[0][0] <= last + 1 <= job.steps(heir)[-1][0]
    assert any(f"Rank 0 is now pod {job.pod_name(heir)}" in event for event in job.events())


def test_a_spot_taint_is_notice_and_a_cordon_is_not(namespace, elastic):
    job = elastic(2, least=1)
    doomed = job.pod_name(1)
    node = namespace.get("pod", doomed)["spec"]["nodeName"]
    try:
        namespace.kubectl("cordon", node)
        job.until_training(0, 2)
        assert job.status()["rendezvous"]["epoch"] == 1
        namespace.kubectl("taint", "node", node, "karpenter.sh/disrupted:NoSchedule")
        job.until("a replacement", lambda status: doomed not in str(status["pods"]))
        eventually("the doomed pod to go", lambda: doomed not in str(job.pods()))
    finally:
        namespace.kubectl("uncordon", node)
        namespace.kubectl("taint", "node", node, "karpenter.sh/disrupted-")
    job.until_training(1, 2)
    status = job.finish(0)
    assert job.repeated_steps(0) == 0 and "karpenter.sh/disrupted" in status["incidents"][0]["message"]


def test_killed_and_frozen_processes_cost_the_survivor_a_step_each_at_most(elastic):
    job = elastic(3, least=2, backoff_limit=3)
    job.signal(0, "KILL")
    job.until_logged(0, r"(?s)pid .*pid .*step")
    # The second takes the job under its minimum, while it recovers from the first.
    job.signal(0, "KILL")
    job.signal(1, "STOP")
    job.until_logged(1, r"(?s)frozen.*pid .*step")
    job.until_training(2, 3)
    status = job.finish(2)
    assert [incident["exitCode"] for incident in status["incidents"]] == [137] * 3
    assert job.repeated_steps(2) <= 3


def test_a_silent_pod_and_a_partition_are_dropped_at_no_cost(elastic):
    job = elastic(3, least=2, change=manifests.with_router)
    peer = job.status()["rendezvous"]["members"][0]["address"]
    for fault in [f"ip route add unreachable {peer}", "ip link set eth0 down"]:
        victim = job.pod_name(2)
        job.shell(2, fault, container="router")
        job.until("a replacement", lambda status, victim=victim: victim not in str(status["pods"]))
        job.until_training(2, 3)
        job.namespace.kubectl(
            "delete", "pod", victim, "--grace-period=1", "--wait=false", "--ignore-not-found"
        )
    assert incidents(job.finish(0)) == [("WorkerLost", 2)] * 2
    assert job.repeated_steps(0) <= 2


def test_under_the_minimum_the_survivor_waits_with_its_state(namespace, elastic):
    job = elastic(2, least=2)
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    namespace.kubectl("delete", "pod", job.pod_name(1), "--force", "--grace-period=0")
    job.until("the hold", lambda status: status["rendezvous"]["elastic"]["held"])
    namespace.kubectl("delete", "quota", "none")
    job.until_training(1, 2)
    job.finish(0)
    assert {size for _, size in job.steps(0)} == {2} and job.steps(1)[0][0] > 1


def test_a_mismatch_fails_the_job_instead_of_resetting_for_ever(elastic):
    job = elastic(2, least=1)
    job.shell(1, "touch /dev/shm/mismatch")
    status = job.until_phase("Failed")
    assert status["failures"] == 1 and 'allreduce "probe": Mismatched tensor shapes' in status["message"]


def test_a_deleted_job_does_not_train_on_through_its_grace_period(namespace, elastic):
    job = elastic(2, least=1)
    namespace.kubectl("delete", "hvd/net")
    eventually("the pods to go", lambda: not job.pods(), seconds=60)


def test_a_script_that_is_not_elastic_starts_short_and_says_that_a_resize_restarts_it(namespace, submit):
    namespace.kubectl("create", "quota", "two", "--hard=pods=2")
    job = submit(
        manifests.job("net", ["sh", "-c", "echo size $HOROVOD_SIZE; sleep 600"], replicas=3, minReplicas=2)
    )
    job.until_logged(0, "size 2")
    namespace.kubectl("delete", "quota", "two")
    status = job.until("a third worker", lambda status: status["workers"] == "3/3")
    assert (
        status["restarts"] == 0
        and "a resize or a lost worker restarts it" in status["conditions"][1]["message"]
    )
