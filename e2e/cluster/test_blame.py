"""What a kubelet does to a job's pods, and whose fault that is."""

from harness import manifests
from harness.cluster import two_worker_nodes
from harness.manifests import pod_spec


def job_with(name, script, pod=None, **container):
    job = manifests.job(name, ["sh", "-c", f"echo working; {script}; sleep 600 & wait"], backoffLimit=1)
    pod_spec(job).update(pod or {})
    pod_spec(job)["containers"][0].update(container)
    return job


def test_a_pods_own_fault_uses_up_the_retries_and_the_pod_stays(submit):
    probe = {"exec": {"command": ["test", "!", "-e", "/tmp/ill"]}, "periodSeconds": 1, "failureThreshold": 1}
    scratch = {"volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]}
    mounts = [{"name": "scratch", "mountPath": "/scratch"}]
    fill = "head -c 2000000 /dev/zero >/scratch/filler"
    cases = [
        (job_with("probe", "touch /tmp/ill", livenessProbe=probe), "liveness"),
        (job_with("disk", fill, scratch, volumeMounts=mounts), "Evicted"),
        (job_with("deadline", "true", {"activeDeadlineSeconds": 4}), "DeadlineExceeded"),
    ]
    jobs = [submit(manifest) for manifest, _ in cases]
    for job, (_, words) in zip(jobs, cases, strict=True):
        job.until_reason("BackoffLimitExceeded", words)
        incidents = job.status()["incidents"]
        assert [each["reason"] for each in incidents] == ["WorkerFailed"] * 2
        assert {each["pod"] for each in incidents} <= {pod["metadata"]["name"] for pod in job.pods()}
    assert "working" in jobs[0].namespace.kubectl("logs", jobs[0].status()["incidents"][0]["pod"])


def test_pods_that_a_node_refuses_back_off_at_no_cost(namespace, submit):
    bound = {"nodeName": two_worker_nodes(namespace)[0]}
    job = submit(job_with("net", "true", bound, resources={"requests": {"cpu": "9999"}}))
    job.until_reason("BackingOff", "OutOfcpu")
    status = job.until("two refusals", lambda status: len(status["incidents"]) > 1)
    assert status["failures"] == 0 and {each["loss"] for each in status["incidents"]} == {"Refused"}
