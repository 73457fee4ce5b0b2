"""Jobs whose state outlives all their pods."""

import re
import subprocess
from contextlib import contextmanager

import pytest

from harness import manifests
from harness.cluster import REPOSITORY, eventually, operator_page

# So long that only events cause a checkpoint.
RARELY = {"volume": "saved", "intervalSeconds": 3600}


def with_volume(source):
    def change(job):
        manifests.pod_spec(job)["volumes"].append({"name": "saved", **source})
        return job

    return change


def shared_volume(namespace):
    namespace.apply(manifests.shared_claim("saved"))
    return with_volume({"persistentVolumeClaim": {"claimName": "saved"}})


def condition(status, kind):
    return next(each for each in status["conditions"] if each["type"] == kind)


def saved_step(status):
    return status["checkpoint"].get("step", 0)


def suspend(namespace, value):
    namespace.kubectl("patch", "hvd/net", "--type=merge", f'--patch={{"spec": {{"suspend": {value}}}}}')


def last_step_during(job, action):
    with job.namespace.stream("logs", "--follow", job.pod_name(0)) as lines:
        next(lines)
        action()
        return max(int(step) for step in re.findall(r"step (\d+) of", "".join(lines)))


@contextmanager
def checkpoint_asked_between_commits(job):
    """Runs `kubectl horovod checkpoint` once worker 0 has stepped past its last commit, and makes no more."""
    job.shell(0, "touch /dev/shm/no-commits")
    job.until_training(0, len(job.status()["membership"]["members"]))
    command = ["kubectl", "horovod", "--namespace", job.namespace.name, "checkpoint", "net", "--timeout=90"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as plugin:
        try:
            assert "saves its next commit" in (said := plugin.stdout.readline()), said
            yield
            assert "Saved step" in (said := plugin.stdout.read()), said
        finally:
            plugin.kill()


def test_a_job_is_saved_when_suspended_below_its_minimum_or_given_notice_and_resumes(
    operator, namespace, elastic
):
    job = elastic(2, least=2, change=shared_volume(namespace), checkpoint=RARELY)
    last = last_step_during(job, lambda: suspend(namespace, "true"))
    status = job.until("the checkpoint", lambda status: saved_step(status) == last)
    assert status["phase"] == "Suspended" and condition(status, "Suspended")["status"] == "True"
    suspend(namespace, "false")
    job.until_training(0, 2)
    assert job.steps(0)[0][0] == last + 1 and job.status()["checkpoint"]["resumedStep"] == last

    namespace.limit_pods("none", 0)
    namespace.kubectl("delete", "pod", job.pod_name(1))
    job.until("the hold", lambda status: status["membership"].get("belowMinReplicas"))
    eventually("a checkpoint of the hold", lambda: saved_step(job.status()) == job.steps(0)[-1][0])
    folder = status["checkpoint"]["location"]
    # The notice may have had a step saved before the hold's.
    *_, sound, held = map(int, re.findall(r"(?m)^step-(\d+)\.json$", job.shell(0, f"ls -1 {folder}")))
    assert last <= sound < held == job.steps(0)[-1][0]
    job.shell(0, f"echo damage >>{folder}/step-{held:012}.json")
    # Frozen, it cannot save again. Frozen for long, it would be killed and count as a failure.
    holder = job.pod_name(0)
    job.signal(0, "STOP")
    namespace.kubectl("delete", "pod", holder, "--grace-period=1")
    namespace.kubectl("delete", "quota", "none")
    job.until_training(0, 2)
    assert job.steps(0)[0][0] == sound + 1
    job.until_event("CheckpointDamaged", str(held))

    # No replacement can start, so only a checkpoint keeps the steps up to the notice.
    namespace.limit_pods("none", 0)
    noticed = job.steps(0)[-1][0]
    namespace.kubectl("delete", "pods", "--selector=roundel.dev/job=net", "--grace-period=3")
    namespace.kubectl("delete", "quota", "none")
    job.until_training(0, 2)
    assert job.steps(0)[0][0] > noticed

    status = job.finish(0, restarts=3)
    assert saved_step(status) == job.steps(0)[-1][0] and condition(status, "Checkpointed")["status"] == "True"
    assert status["failures"] == 0 and 0 < status["progress"]["goodput"] < 1
    # A rank's metrics exist only while its job runs.
    name = r"(roundel_(?!rank_)\w+)"
    documented = re.findall(f"`{name}`", (REPOSITORY / "docs/monitoring.md").read_text())
    assert set(re.findall(f"# TYPE {name}", operator_page(operator, "/metrics"))) == set(documented)


def test_a_job_that_is_not_elastic_saves_when_asked_and_loses_no_step_to_an_eviction(
    namespace, elastic, horovod
):
    job = elastic(2, least=None, change=shared_volume(namespace), checkpoint=RARELY)
    for _ in range(2):
        before, reached = saved_step(job.status()), job.steps(0)[-1][0]
        (step,) = map(int, re.findall(r"Saved step (\d+) in /", horovod("checkpoint", "net")))
        assert step == saved_step(job.status()) >= max(before + 1, reached - 1)
        eventually("a later step", lambda step=step: job.steps(0)[-1][0] > step + 1)
    namespace.kubectl("delete", "pod", job.pod_name(1))
    job.until_training(1, 2)
    status = job.finish(0, restarts=1)
    assert job.repeated_steps(0) == status["failures"] == status["progress"]["stepsLost"] == 0


@pytest.mark.usefixtures("horovod")
def test_a_request_to_save_waits_for_a_commit_that_is_as_far_as_the_job(namespace, elastic):
    # One rank's commits need no comparison, so the last one could be saved at once.
    job = elastic(1, least=None, change=shared_volume(namespace), checkpoint=RARELY)
    with checkpoint_asked_between_commits(job):
        job.shell(0, "rm /dev/shm/no-commits")


@pytest.mark.usefixtures("horovod")
def test_a_request_to_save_outlasts_the_rank_that_took_it(namespace, elastic):
    job = elastic(2, least=1, backoff_limit=1, change=shared_volume(namespace), checkpoint=RARELY)
    with checkpoint_asked_between_commits(job):
        job.signal(0, "KILL")


def test_a_store_that_breaks_is_reported_and_a_suspension_waits_for_it(namespace, elastic):
    often = {"volume": "saved", "intervalSeconds": 1}
    job = elastic(1, least=1, change=shared_volume(namespace), checkpoint=often)
    folder = job.until("a checkpoint", saved_step)["checkpoint"]["location"]
    # A link to nowhere takes the folder's place, unless a save has made the folder again first.
    job.shell(0, f"mv {folder} {folder}.away; until ln -sT /dev/null/none {folder}; do rm -r {folder}; done")
    job.until_reason("CheckpointFailed", "Cannot save")
    assert condition(job.status(), "Ready")["status"] == "False"
    job.until_event("CheckpointFailed")
    suspend(namespace, "true")
    job.until_reason("ChangeDeferred", "Cannot save")
    job.until_training(0, 1)
    step = job.steps(0)[-1][0]
    job.shell(0, f"(sleep 1; rm {folder}; mv -T {folder}.away {folder}) >/dev/null 2>&1 &")
    assert saved_step(job.until_phase("Suspended")) >= step


def test_a_fixed_size_job_with_no_checkpoint_trains_on_through_a_resize(namespace, elastic):
    job = elastic(1, least=None)
    job.until("a step", lambda status: status["progress"]["step"])
    edit = '{"spec": {"replicas": 2}}'
    namespace.kubectl("patch", "hvd/net", "--type=merge", f"--patch={edit}")
    job.until_reason("ChangeDeferred")
    job.until_training(0, 1)
    job.finish(0)


def test_a_volume_that_the_template_lacks_is_named(submit):
    job = submit(manifests.job("net", ["true"], checkpoint={"volume": "typo"}))
    job.until_reason("InvalidTemplate", 'spec.checkpoint.volume is "typo"')


def test_a_named_run_is_resumed_by_a_new_job_which_waits_while_its_files_are_away(namespace, elastic):
    change, named = shared_volume(namespace), RARELY | {"runName": "trial"}
    job = elastic(1, least=None, change=change, checkpoint=named)
    saved = last_step_during(job, lambda: suspend(namespace, "true"))
    status = job.until("the checkpoint", lambda status: saved_step(status) == saved)
    folder = status["checkpoint"]["location"]
    namespace.kubectl("delete", "hvd/net", "--cascade=foreground")

    job = elastic(1, least=None, backoff_limit=1, change=change, checkpoint=named)
    assert job.steps(0)[0][0] == saved + 1
    job.until("the earlier job's step", lambda status: saved_step(status) == saved)
    job.shell(0, f"mv {folder} {folder}.away")
    job.signal(0, "KILL")
    job.until_reason("CheckpointFailed", f"step {saved} was saved, but")
    job.shell(0, f"mkdir -p {folder} && mv {folder}.away/*.safetensors {folder}.away/*.json {folder}")
    job.until_reason("Saved")
    job.finish(0, restarts=1)
