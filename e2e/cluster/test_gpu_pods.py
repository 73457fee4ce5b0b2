"""Jobs on nodes that advertise GPUs. The nodes have none, so this covers only what the operator does."""

import json

import pytest

from harness import manifests
from harness.cluster import advertise, two_worker_nodes

GPU = "nvidia.com/gpu"


@pytest.fixture
def gpu_nodes(namespace):
    nodes = two_worker_nodes(namespace)
    for node in nodes:
        advertise(namespace, node, GPU, 2)
        namespace.kubectl("taint", "node", node, f"{GPU}=present:NoSchedule")
    yield nodes
    for node in nodes:
        namespace.kubectl("taint", "node", node, f"{GPU}-")
        advertise(namespace, node, GPU, None)


@pytest.mark.alone
def test_slots_follow_the_gpus_and_pods_are_shaped_for_nccl(submit, gpu_nodes):
    place = "$HOROVOD_RANK/$HOROVOD_SIZE $HOROVOD_LOCAL_RANK/$HOROVOD_LOCAL_SIZE"
    report = f"echo {place} $NCCL_SOCKET_IFNAME $(stat -fc %T /dev/shm)"
    manifest = manifests.job("net", ["sh", "-c", report], replicas=2)
    manifests.pod_spec(manifest)["containers"][0]["resources"] = {"limits": {GPU: 2}}
    job = submit(manifest)
    members = job.until_phase("Complete")["membership"]["members"]
    assert sorted(member["node"] for member in members) == sorted(gpu_nodes)
    for worker in range(2):
        for slot in range(2):
            assert f"<stdout>:{2 * worker + slot}/4 {slot}/2 =eth0 tmpfs\n" in job.log(worker)
    spec = job.pods()[0]["spec"]
    assert {"key": GPU, "operator": "Exists", "effect": "NoSchedule"} in spec["tolerations"]
    assert {"name": "roundel-shm", "emptyDir": {"medium": "Memory"}} in spec["volumes"]
    assert GPU not in json.dumps(spec["initContainers"])
