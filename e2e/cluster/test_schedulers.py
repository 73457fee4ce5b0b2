"""Sites' schedulers. None of them runs here: the tests bind pods, or admit them, in their place.

SCHEDULER_CRDS may name a folder with the real PodGroup definitions. Otherwise test doubles take any fields.
"""

import json
import os
from pathlib import Path

import pytest

from harness import foreign_kinds, manifests
from harness.cluster import eventually, two_worker_nodes

UNTIL_TOLD = ["sh", "-c", "until [ -e /dev/shm/finish ]; do sleep 0.2; done"]
KUEUE = "kueue.x-k8s.io"
RESOURCES = {"cpu": "20m", "memory": str(2 * 2**20)}
QUOTA = RESOURCES | {f"requests.{name}": amount for name, amount in RESOURCES.items()}


def definition(group, version):
    if folder := os.environ.get("SCHEDULER_CRDS"):
        return foreign_kinds.read(Path(folder, f"{group}_podgroups.yaml"))
    return foreign_kinds.double(group, version, "PodGroup")


def live_pods(job, count):
    def probe():
        pods = [pod for pod in job.pods() if "deletionTimestamp" not in pod["metadata"]]
        return len(pods) == count and pods

    return eventually(f"{count} pods", probe)


def tags(pod):
    return pod["metadata"]["labels"] | pod["metadata"]["annotations"]


def patch(namespace, name, change):
    namespace.kubectl("patch", name, "--type=merge", f"--patch={json.dumps(change)}")


@pytest.mark.parametrize(
    "scheduling, group, version, scheduler_name, key, spec",
    [
        ({"scheduler": "Volcano", "queue": "a"}, "scheduling.volcano.sh", "v1beta1", "volcano",
         "scheduling.k8s.io/group-name",
         {"queue": "a", "minResources": QUOTA, "priorityClassName": "system-cluster-critical"}),
        ({"scheduler": "KAI", "queue": "a"}, "scheduling.run.ai", "v2alpha2", "kai-scheduler",
         "pod-group-name", {"queue": "a", "priorityClassName": "system-cluster-critical"}),
        ({"scheduler": "Coscheduling"}, "scheduling.x-k8s.io", "v1alpha1", "scheduler-plugins-scheduler",
         "scheduling.x-k8s.io/pod-group", {"minResources": RESOURCES}),
    ],
    ids=["Volcano", "KAI", "Coscheduling"],
)  # fmt: skip
def test_a_pod_group_follows_the_job(
    namespace, submit, scheduling, group, version, scheduler_name, key, spec
):
    manifest = manifests.job("net", UNTIL_TOLD, replicas=2, scheduling=scheduling)
    manifests.pod_spec(manifest)["priorityClassName"] = "system-cluster-critical"
    manifests.pod_spec(manifest)["containers"][0]["resources"] = {"requests": {"cpu": "10m", "memory": "1Mi"}}
    job = submit(manifest)
    job.until_reason("SchedulerNotInstalled", f"lacks the CRD podgroups.{group}")
    assert job.pods() == []

    def groups():
        return namespace.get(f"podgroups.{group}")["items"]

    with foreign_kinds.added([definition(group, version)]):
        pods = live_pods(job, 2)
        (pod_group,) = groups()
        assert pod_group["spec"] == {"minMember": 2, **spec}
        for pod in pods:
            assert (pod["spec"]["schedulerName"], tags(pod)[key]) == (
                scheduler_name,
                pod_group["metadata"]["name"],
            )
            assert "schedulingGates" not in pod["spec"]

        patch(namespace, "hvd/net", {"spec": {"replicas": 1}})
        eventually("a smaller minimum", lambda: groups()[0]["spec"]["minMember"] == 1)
        assert groups()[0]["spec"].get("minResources", {"cpu": "10m"})["cpu"] == "10m"
        (pod,) = live_pods(job, 1)
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod["metadata"]["name"]}}
        target = {"name": two_worker_nodes(namespace)[0]}
        namespace.kubectl("create", "-f", "-", stdin=json.dumps(binding | {"target": target}))
        job.until_phase("Running")
        job.shell(0, "touch /dev/shm/finish")
        job.until_phase("Complete")
        eventually("the group to go", lambda: not groups(), 30)


def test_under_kueue_a_job_keeps_its_size_and_closes_its_groups(namespace, submit):
    manifest = manifests.job("net", UNTIL_TOLD, replicas=2, scheduling={"scheduler": "Kueue", "queue": "a"})
    # As Kueue's webhook would.
    manifests.pod_spec(manifest)["schedulingGates"] = [{"name": f"{KUEUE}/admission"}]
    manifest["spec"]["template"]["metadata"] = {"finalizers": [f"{KUEUE}/managed"]}
    job = submit(manifest)
    job.until_reason("SchedulerNotInstalled", f"workloads.{KUEUE}")

    def finalize(pods):
        for name in (pod["metadata"]["name"] for pod in pods):
            eventually(
                "the group to be closed",
                lambda name=name: (
                    tags(namespace.get("pod", name)).get(f"{KUEUE}/retriable-in-group") == "false"
                ),
            )
            patch(namespace, f"pod/{name}", {"metadata": {"finalizers": None}})

    def group_of(pods):
        (group,) = {
            tuple(
                tags(pod)[f"{KUEUE}/{key}"]
                for key in ["pod-group-name", "pod-group-total-count", "queue-name"]
            )
            for pod in pods
        }
        return group

    with foreign_kinds.added([foreign_kinds.double(KUEUE, "v1beta2", "Workload")]):
        first = live_pods(job, 2)
        assert group_of(first)[1:] == ("2", "a")
        job.until_reason("WaitingForQueue", f"describe workload {group_of(first)[0]}")
        namespace.kubectl("scale", "hvd/net", "--replicas=1")
        for pod in first:
            patch(namespace, f"pod/{pod['metadata']['name']}", {"spec": {"schedulingGates": None}})
        status = job.until_phase("Running")
        assert status["workers"] == "2/2" and "keeps its 2 workers. To run with 1" in str(
            status["conditions"]
        )
        assert not any(f"{KUEUE}/retriable-in-group" in tags(pod) for pod in job.pods())

        patch(namespace, "hvd/net", {"spec": {"suspend": True}})
        finalize(first)
        patch(namespace, "hvd/net", {"spec": {"suspend": False}})
        second = live_pods(job, 1)
        assert group_of(second)[0] != group_of(first)[0] and group_of(second)[1] == "1"
        namespace.kubectl("delete", "hvd/net")
        finalize(second)
