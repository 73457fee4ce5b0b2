"""What the other tests take on trust from a node, which on the lab may be a test double."""

import json

import pytest

from harness import manifests
from harness.cluster import CommandFailed, eventually


def pod(script, spec=None, **container):
    main = {"name": "main", "image": manifests.busybox_image(), "command": ["sh", "-c", script], **container}
    spec = {"containers": [main], "terminationGracePeriodSeconds": 0, **(spec or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "net"}, "spec": spec}


def test_a_pods_restrictions_hold_and_exec_carries_input_and_exit_codes(namespace):
    security = {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": ["NET_RAW"]},
    }
    volumes = {"volumes": [{"name": "kept", "emptyDir": {}}]}
    mounts = [{"name": "kept", "mountPath": "/kept", "readOnly": True}]
    namespace.apply(pod("exec sleep 600", volumes, securityContext=security, volumeMounts=mounts))
    namespace.kubectl("wait", "pod/net", "--for=condition=Ready")

    def execute(*command, stdin=""):
        return namespace.kubectl("exec", "--stdin", "net", "--", *command, stdin=stdin)

    for process in "1", "self":
        status = execute("cat", f"/proc/{process}/status")
        assert f"CapEff:\t{1 << 13:016x}\n" in status and "NoNewPrivs:\t1\n" in status
    for file in "/tmp/file", "/kept/file":
        with pytest.raises(CommandFailed, match="Read-only file system"):
            execute("touch", file)
    assert execute("cat", stdin="é\n" * 100_000) == "é\n" * 100_000
    with pytest.raises(CommandFailed, match="exit code 7"):
        execute("sh", "-c", "exit 7")


def test_a_failed_liveness_probe_restarts_the_container_and_its_log_is_kept(namespace):
    probe = {"exec": {"command": ["test", "!", "-e", "/tmp/ill"]}, "periodSeconds": 1, "failureThreshold": 1}
    script = "[ -e /dev/shm/ran ] || { touch /dev/shm/ran; echo first; touch /tmp/ill; }; exec sleep 600"
    namespace.apply(pod(script, livenessProbe=probe))

    def restarted():
        containers = namespace.get("pod", "net")["status"].get("containerStatuses", [])
        return next((each for each in containers if each["restartCount"] and each["ready"]), None)

    assert eventually("a restart", restarted)["lastState"]["terminated"]["exitCode"] == 137
    assert namespace.kubectl("logs", "net", "--previous") == "first\n"


def test_a_startup_probe_holds_the_liveness_probe_back(namespace):
    def probe(file, failures):
        return {"exec": {"command": ["test", "-e", file]}, "periodSeconds": 1, "failureThreshold": failures}

    probes = {"startupProbe": probe("/tmp/up", 60), "livenessProbe": probe("/tmp/up", 1)}
    namespace.apply(pod("sleep 2; touch /tmp/up; exec sleep 600", {"restartPolicy": "Never"}, **probes))
    namespace.kubectl("wait", "pod/net", "--for=condition=Ready")
    namespace.kubectl("exec", "net", "--", "test", "-e", "/tmp/up")


def test_a_pod_gets_500_kb_of_environment(namespace):
    variables = [{"name": f"PART{number}", "value": "x" * 100_000} for number in range(5)]
    large = pod('[ "${#PART4}" = 100000 ]', {"restartPolicy": "Never"}, env=variables)
    namespace.kubectl("create", "-f", "-", stdin=json.dumps(large))
    namespace.kubectl("wait", "pod/net", "--for=jsonpath={.status.phase}=Succeeded")
