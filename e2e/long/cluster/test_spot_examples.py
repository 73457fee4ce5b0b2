"""The manifests of the stock scripts' examples. The LoRA example needs a model hub, which the lab lacks."""

import re

import pytest

from harness import examples, manifests
from harness.job import Job

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("name", ["lightning", "ddp"])
def test_an_example_learns_though_it_loses_rank_0(namespace, name):
    objects = examples.load(namespace, name)
    manifests.with_lab_packages(objects["HorovodJob"], "trainers")
    objects["HorovodJob"]["spec"]["replicas"] = 2
    manifests.pod_spec(objects["HorovodJob"])["containers"][0]["command"].append("--epochs=2")
    namespace.apply(*objects.values())
    job = Job(namespace, name)
    training = job.until("steps", lambda status: status.get("progress", {}).get("step", 0) > 0, 300)
    evicted = training["membership"]["members"][0]["pod"]
    namespace.kubectl("delete", "pod", evicted, "--wait=false")
    status = job.until_phase("Complete", 600)
    pods = [member["pod"] for member in status["membership"]["members"]]
    assert evicted not in pods and status["progress"]["stepsLost"] == 0
    assert float(re.findall(r"test accuracy ([\d.]+)%", namespace.kubectl("logs", pods[0]))[-1]) > 80
