"""One job trains through all that can happen to the operator."""

import json
import os
import shutil
import signal

import pytest

from harness import cluster, manifests
from harness.chart import CHART
from harness.cluster import CommandFailed, eventually, is_lab, leader, operator_page, run
from harness.job import Job

pytestmark = pytest.mark.alone


@pytest.fixture
def helm(operator, tmp_path):
    """Runs helm on the release, in a namespace that enforces `restricted`, and restores it afterwards."""
    operator.kubectl("apply", "--filename", str(cluster.REPOSITORY / "manifests/namespace.yaml"))
    values = tmp_path / "values.json"
    values.write_text(run("helm", "get", "values", "roundel", "--namespace", operator.name, "--output=json"))

    def helm(verb, *arguments):
        given = [f"--values={values}"] if verb == "upgrade" else []
        run("helm", verb, "roundel", "--namespace", operator.name, "--wait", *given, *map(str, arguments))

    yield helm
    helm("upgrade", CHART, "--install")
    until_rolled_out(operator)


def until_rolled_out(operator):
    def probe():
        pods = [pod["metadata"]["name"] for pod in operator.get("pods")["items"]]
        return len(pods) == 2 and leader(operator) in pods

    eventually("the old replicas to go", probe)


def until_connected(operator, agents):
    def probe():
        try:
            return f"roundel_rendezvous_connections {agents}\n" in operator_page(operator, "/metrics")
        except CommandFailed:
            return False

    eventually(f"{agents} agents at the leader", probe)


def test_an_upgrade_and_the_loss_of_leaders_cost_no_step(operator, namespace, helm, elastic, tmp_path):
    job = elastic(2, 1)
    before = job.status()

    newer = shutil.copytree(CHART, tmp_path / "chart")
    crd = newer / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("- hvd\n", "- hvd\n    - newer\n"))
    settings = f"watchNamespaces={{{namespace.name},default}},networkPolicy.enabled=true"
    egress = "--set-json=networkPolicy.workerEgress=" + json.dumps([{"ports": [{"port": 443}]}])
    helm("upgrade", newer, f"--set={settings},workerImagePullSecrets[0].name=registry", egress)
    until_rolled_out(operator)
    until_connected(operator, 2)
    assert "newer" in operator.get("crd", "horovodjobs.roundel.dev")["spec"]["names"]["shortNames"]
    (policy,) = eventually(
        "the job's egress rules",
        lambda: [each for each in namespace.get("networkpolicies")["items"] if "egress" in each["spec"]],
    )
    assert [port["port"] for rule in policy["spec"]["egress"][1:] for port in rule["ports"]] == [
        8443,
        53,
        53,
        5353,
        5353,
        443,
    ]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
    with pytest.raises(CommandFailed, match=r": no\b"):
        operator.kubectl(
            "auth", "can-i", f"--as=system:serviceaccount:{operator.name}:roundel", "list", "pods"
        )

    killed = leader(operator)
    if is_lab():
        os.kill(int(run("pgrep", "--full", "--", f"--pod-name={killed}")), signal.SIGKILL)
    operator.kubectl("delete", "pod", killed, "--force", "--grace-period=0")
    eventually("another leader", lambda: leader(operator) not in ("", killed))
    until_connected(operator, 2)
    job.until_training(0, 2)
    assert job.repeated_steps(0) == 0
    assert (job.status()["pods"], job.status()["membership"]) == (before["pods"], before["membership"])

    namespace.kubectl("delete", "pod", job.pod_name(1), "--force", "--grace-period=0")
    job.until(
        "a new member",
        lambda status: (
            len(members := status["membership"]["members"]) == 2
            and members != before["membership"]["members"]
        ),
    )
    job.until_training(1, 2)
    assert namespace.get("pod", job.pod_name(1))["spec"]["imagePullSecrets"] == [{"name": "registry"}]

    helm("uninstall")
    assert operator.get("deployments")["items"] == []
    job.until_training(0, 2)
    helm("upgrade", CHART, "--install")
    job.finish(0)


def test_a_deposed_leader_steps_down_and_followers_send_agents_on(operator, namespace):
    deposed = leader(operator)
    (follower,) = [pod for pod in operator.get("pods")["items"] if pod["metadata"]["name"] != deposed]
    holder = f"{follower['metadata']['name']}@{follower['status']['podIP']}:8443"
    operator.kubectl("patch", "lease/roundel", "--patch", json.dumps({"spec": {"holderIdentity": holder}}))

    def is_back():
        container = operator.get("pod", deposed)["status"]["containerStatuses"][0]
        return "lost the Lease" in str(container["lastState"]) and container["ready"]

    eventually("the old leader to come back as a follower", is_back)
    assert "roundel_leader 0\n" in operator_page(operator, "/metrics", deposed)
    namespace.apply(manifests.job("net", ["sleep", "600"]))
    job = Job(namespace, "net")
    job.until_logged(0, "attempt 1")
    address = operator.get("pod", deposed)["status"]["podIP"]
    job.until_a_second_agent_says(0, f"--rendezvous {address}:8443 -- sleep 9", "connected to the operator")
