"""Gangs on the default scheduler. Each test offers a device of its own, so only its jobs compete."""

import pytest

from harness import manifests
from harness.cluster import advertise, two_worker_nodes


class Cluster:
    def __init__(self, namespace, submit):
        self.namespace, self.submit = namespace, submit
        self.device = f"roundel.dev/{namespace.name}"
        self.nodes = two_worker_nodes(namespace)

    def offer(self, *counts):
        for node, count in zip(self.nodes, counts, strict=True):
            advertise(self.namespace, node, self.device, count)

    def manifest(self, name, replicas, priority_class=None, **spec):
        job = manifests.job(
            name, ["sh", "-c", "until [ -e /dev/shm/finish ]; do sleep 0.2; done"], replicas=replicas, **spec
        )
        manifests.pod_spec(job)["containers"][0]["resources"] = {"limits": {self.device: 1}}
        manifests.pod_spec(job)["priorityClassName"] = priority_class
        return job

    def job(self, *arguments, **spec):
        return self.submit(self.manifest(*arguments, **spec))


@pytest.fixture
def cluster(namespace, submit):
    cluster = Cluster(namespace, submit)
    yield cluster
    cluster.offer(None, None)


def placed(job):
    return sum("nodeName" in pod["spec"] and "deletionTimestamp" not in pod["metadata"] for pod in job.pods())


def finish(job):
    job.until_phase("Running")
    for index in range(len(job.status()["pods"])):
        job.shell(index, "touch /dev/shm/finish")
    assert job.until_phase("Complete")["restarts"] == 0


def test_two_jobs_that_each_need_most_of_the_cluster_run_one_after_the_other(cluster):
    """Both wait for the same devices to appear, which would give each of them half."""
    cluster.offer(0, 0)
    jobs = [cluster.job(name, 3) for name in ("first", "second")]
    jobs[1].until_reason("WaitingForTurn", "Waiting for job first")
    cluster.offer(2, 2)
    jobs[0].until_phase("Running")
    jobs[1].until_reason("Unschedulable", "1 of 3 workers placed")
    for job in jobs:
        finish(job)


def test_priority_goes_before_age_and_a_gang_waits_for_nodes_that_come_later(cluster):
    cluster.offer(0, 0)
    holder = cluster.job("holder", 2)
    holder.until_reason("Unschedulable", "0 of 2 workers placed")
    older = cluster.job("older", 2)
    older.until_reason("WaitingForTurn")
    urgent = cluster.job("urgent", 2, "system-cluster-critical")
    urgent.until_reason("WaitingForTurn")
    cluster.namespace.kubectl("delete", "hvd/holder")
    urgent.until_reason("Unschedulable")
    older.until_reason("WaitingForTurn", "job urgent")
    cluster.offer(1, 1)
    finish(urgent)
    finish(older)


def test_a_partly_placed_gang_gives_way_and_a_running_jobs_replacement_skips_the_line(cluster):
    cluster.offer(2, 1)
    large = cluster.job("large", 4, scheduling={"placementTimeoutSeconds": 6})
    large.until_reason("Unschedulable")
    small = cluster.job("small", 2)
    large.until_reason("GangReleased", "Only 3 of 4 workers were placed in 6 s")
    small.until_phase("Running")
    cluster.namespace.kubectl("delete", "hvd/large")

    hopeless = cluster.manifest("hopeless", 2)
    manifests.pod_spec(hopeless)["containers"][0]["resources"]["limits"][cluster.device] = 9
    cluster.submit(hopeless).until_reason("Unschedulable")
    cluster.namespace.kubectl("delete", "pod", small.pod_name(1), "--wait=false")
    status = small.until("a restart", lambda status: status["restarts"] == 1)
    assert status["failures"] == 0


def test_a_job_that_its_quota_blocks_holds_nothing_and_blocks_no_one(cluster):
    cluster.offer(2, 2)
    cluster.namespace.limit_pods("two", 2)
    blocked = cluster.job("blocked", 3)
    blocked.until_reason("GangReleased", "room for only 2 of 3 workers")
    finish(cluster.job("fits", 2))
    assert placed(blocked) == 0


def test_a_job_is_packed_by_its_topology_key(cluster):
    cluster.offer(2, 2)
    job = cluster.job("packed", 2, scheduling={"topologyKey": "kubernetes.io/hostname"})
    assert len({member["node"] for member in job.until_phase("Running")["membership"]["members"]}) == 1
