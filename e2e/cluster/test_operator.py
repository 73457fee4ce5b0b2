"""The operator itself: its absence, its gate and what it serves."""

import functools
import re
from contextlib import contextmanager

import pytest

from harness import manifests
from harness.cluster import CommandFailed, eventually, operator_page


@contextmanager
def killed(operator):
    operator.kubectl("scale", "deployment/roundel", "--replicas=0")
    try:
        operator.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
        yield
    finally:
        operator.kubectl("scale", "deployment/roundel", "--replicas=2")
        operator.kubectl("rollout", "status", "deployment/roundel", "--timeout=2m")


def steps(job):
    return [int(step) for step in re.findall(r"step (\d+)", job.log(0))]


@pytest.mark.alone
def test_killing_the_operator_mid_training_costs_the_job_nothing(operator, submit, trainer):
    broken = manifests.job("broken", ["true"])
    manifests.pod_spec(broken)["volumes"] = "data"
    submit(broken)
    job = submit(*trainer(replicas=2))
    job.until_logged(0, "step 3")
    before = job.status()
    with killed(operator):
        job.until_logged(0, "no contact with the operator")
        job.until_logged(0, f"step {steps(job)[-1] + 20}\n")
    job.shell(0, "touch /dev/shm/finish")
    after = job.until_phase("Complete")
    assert (after["restarts"], after["pods"], after["membership"]["number"]) == (0, before["pods"], 1)
    assert steps(job) == list(range(1, len(steps(job)) + 1))


@pytest.mark.alone
def test_the_retry_count_survives_the_operator_and_so_does_a_failure_in_its_absence(operator, submit):
    # Kubernetes turns $$ into $.
    script = "until rm /dev/shm/doomed 2>/dev/null; do sleep 0.1; done; echo out of memory; kill -9 $$$$"
    job = submit(manifests.job("net", ["sh", "-c", script], backoffLimit=2))

    def doom(attempt):
        job.until_logged(0, f"attempt {attempt}")
        job.shell(0, "touch /dev/shm/doomed")

    doom(1)
    job.until_logged(0, "attempt 2")
    with killed(operator):
        doom(2)
    doom(3)
    status = job.until_phase("Failed")
    assert (status["restarts"], status["failures"]) == (2, 3)
    assert "exited with code 137 (SIGKILL). Its last lines:\nout of memory" in status["message"]


def test_only_a_token_of_the_jobs_own_pod_is_admitted(namespace, submit):
    ours, theirs = (submit(manifests.job(name, ["sleep", "600"])) for name in ["ours", "theirs"])
    theirs.until_logged(0, "attempt 1")
    before = ours.until_phase("Running")
    our_uid = namespace.get("hvd", "ours")["metadata"]["uid"]
    unbound = namespace.kubectl("create", "token", "default", "--audience=roundel.dev/rendezvous")
    theirs.shell(0, f"printf %s {unbound.strip()} >/dev/shm/unbound")
    for token, words in [
        ("$ROUNDEL_TOKEN_FILE", "belongs to another job"),
        ("/var/run/secrets/kubernetes.io/serviceaccount/token", "not valid for roundel.dev/rendezvous"),
        ("/dev/shm/unbound", "not bound to a pod"),
    ]:
        output = theirs.until_a_second_agent_says(0, f"--job {our_uid} --token-file {token} -- true", words)
        assert "refused: " in output and "connected" not in output
    assert ours.status() == before


def test_metrics_and_probes_are_served(operator, namespace, submit):
    job = submit(manifests.job("net", ["sleep", "600"], replicas=2))
    job.until_phase("Running")

    fetch = functools.partial(operator_page, operator)
    assert fetch("/healthz") == fetch("/readyz") == "ok\n"
    labels = f'horovodjob="net",namespace="{namespace.name}"'
    eventually(
        "the phase in the metrics",
        lambda: f'roundel_job_phase{{{labels},phase="Running"}} 1' in fetch("/metrics"),
    )
    metrics = fetch("/metrics")
    assert f"roundel_job_workers_ready{{{labels}}} 2" in metrics
    namespace.kubectl("delete", "hvd", "net")
    eventually("the job to leave the metrics", lambda: labels not in fetch("/metrics"))


@pytest.mark.parametrize("action", ["update horovodjobs", "list secrets", "create pods --subresource=exec"])
def test_the_operator_may_not(operator, action):
    account = f"--as=system:serviceaccount:{operator.name}:roundel"
    assert operator.kubectl("auth", "can-i", account, "create", "pods") == "yes\n"
    with pytest.raises(CommandFailed, match=r": no\b"):
        operator.kubectl("auth", "can-i", account, *action.split())


@pytest.mark.parametrize("role, may_write", [("view", False), ("edit", True), ("admin", True)])
def test_the_built_in_roles_cover_jobs_but_not_their_status(namespace, role, may_write):
    namespace.kubectl("create", "rolebinding", "user", f"--clusterrole={role}", "--user=someone")

    def may(action):
        try:
            return namespace.kubectl("auth", "can-i", "--as=someone", *action.split()) == "yes\n"
        except CommandFailed:
            return False

    eventually("the binding", lambda: may("watch horovodjobs"))
    assert may("create horovodjobs") == may("patch horovodjobs --subresource=scale") == may_write
    assert not may("update horovodjobs --subresource=status")
