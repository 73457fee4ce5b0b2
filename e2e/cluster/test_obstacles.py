"""Whatever keeps a job from training shows in its status, and touches no other job."""

import json

import pytest

from harness import manifests
from harness.job import Job
from harness.manifests import pod_spec

NO_DNS = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}


def job_with(name, pod=None, container=None):
    job = manifests.job(name, ["true"], backoffLimit=0)
    pod_spec(job).update(pod or {})
    pod_spec(job)["containers"][0].update(container or {})
    return job


def test_each_broken_job_shows_its_cause_while_a_healthy_one_completes(submit):
    cases = [
        (
            job_with("shape", pod={"volumes": "data"}),
            "InvalidTemplate",
            "spec.template.spec.volumes must be a list",
        ),
        (job_with("kind", pod={"nodeSelector": "all"}), "PodRejected", "spec.nodeSelector"),
        (
            job_with("typo", container={"resource": {}}),
            "PodRejected",
            'unknown field "spec.containers[0].resource"',
        ),
        (
            job_with("negative", pod={"activeDeadlineSeconds": -5}),
            "PodRejected",
            "spec.activeDeadlineSeconds",
        ),
        (job_with("image", container={"image": "127.0.0.1:1/none"}), "ImagePullFailed", "127.0.0.1:1/none"),
        (
            job_with("huge", container={"resources": {"requests": {"cpu": "9999"}}}),
            "Unschedulable",
            "Insufficient cpu",
        ),
        (
            job_with("secret", container={"envFrom": [{"secretRef": {"name": "gone"}}]}),
            "ContainerFailed",
            '"gone" not found',
        ),
        (job_with("offline", pod=NO_DNS), "OperatorUnreachable", "cannot reach the operator"),
        (
            job_with("command", container={"command": ["pyhton"]}),
            "BackoffLimitExceeded",
            'cannot start "pyhton"',
        ),
    ]
    jobs = {manifest["metadata"]["name"]: submit(manifest) for manifest, _, _ in cases}
    submit(job_with("healthy")).until_phase("Complete")
    for job, (_, reason, words) in zip(jobs.values(), cases, strict=True):
        job.until_reason(reason, words)
        job.until_event(reason)
    assert "failed to lookup address" in jobs["offline"].log(0)

    assert submit(job_with("image")).until_phase("Complete")["failures"] == 0


@pytest.mark.parametrize("kind", ["quota", "policy"])
def test_a_rejected_pod_shows_why_and_the_job_goes_on_once_it_is_allowed(namespace, submit, kind):
    level = "pod-security.kubernetes.io/enforce"
    if kind == "quota":
        namespace.limit_pods("none", 0)
        words, allow = "quota: none", "delete quota none"
    else:
        namespace.kubectl("label", "namespace", namespace.name, f"{level}=restricted")
        words, allow = "violates PodSecurity", f"label namespace {namespace.name} {level}-"
    job = submit(job_with("net"))
    job.until_reason("PodRejected", words)
    namespace.kubectl(*allow.split())
    job.until_phase("Complete")


def test_a_service_of_the_same_name_is_left_alone(namespace, submit):
    namespace.kubectl("create", "service", "clusterip", "net", "--tcp=80")
    job = submit(job_with("net"))
    job.until_phase("Complete")
    job.until_event("ServiceRejected", "already exists")
    assert "ownerReferences" not in namespace.get("service", "net")["metadata"]


def test_an_unreachable_peer_is_named_and_waited_for_at_no_cost(submit, python_job):
    source = """
        import os, time, horovod.torch as hvd
        while os.environ["HOROVOD_RANK"] == "1" and not os.path.exists("/dev/shm/go"):
            time.sleep(0.1)
        hvd.init()
    """
    code, manifest = python_job(source, replicas=2, backoffLimit=0)
    job = submit(code, manifests.with_router(manifest))
    peer = job.until_phase("Running")["membership"]["members"][0]["address"]
    job.shell(1, f"ip route add unreachable {peer}", container="router")
    job.shell(1, "touch /dev/shm/go")
    job.until_reason("PeerUnreachable", f"Rank 1 in pod {job.pod_name(1)} cannot reach rank 0 at {peer}")
    job.shell(1, f"ip route del unreachable {peer}", container="router")
    assert job.until_phase("Complete")["restarts"] == 0


def test_a_status_that_outgrows_etcd_is_reported(namespace):
    manifest = manifests.job("net", ["true", "x" * 1_530_000], replicas=4096)
    # Should the status fit after all, no pod is made.
    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    namespace.kubectl("create", "-f", "-", stdin=json.dumps(manifest))
    Job(namespace, "net").until_event("StatusRejected", "too large")
