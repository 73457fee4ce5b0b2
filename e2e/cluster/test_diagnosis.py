"""A rank that skips a collective, or is slow, is found by name, and a running job gives a timeline."""

import json
import re

import pytest

from harness import manifests
from harness.cluster import REPOSITORY, CommandFailed, operator_page

# Rank 3 skips or lags while a file of that name is in its /dev/shm.
SOURCE = """
    import pathlib, time, numpy, horovod.numpy as hvd
    hvd.init()

    def is_told(word):
        return hvd.rank() == 3 and pathlib.Path("/dev/shm", word).exists()

    def skip_the_loss():
        while is_told("skip"):
            time.sleep(0.1)

    print("training")
    while True:
        skip_the_loss()
        time.sleep(0.1 if is_told("lag") else 0.02)
        hvd.allreduce(numpy.ones(100, "float32"), name="loss")
"""


@pytest.fixture
def training(submit, python_job):
    def training(**variables):
        code, job = python_job(SOURCE, replicas=2, slotsPerWorker=2, backoffLimit=1)
        environment = manifests.pod_spec(job)["containers"][0].setdefault("env", [])
        environment += [{"name": name, "value": value} for name, value in variables.items()]
        running = submit(code, job)
        running.until_logged(1, "training")
        return running

    return training


def holdup(job, reason):
    return job.until(reason, lambda status: status.get("holdup", {}).get("reason") == reason, 60)


def test_a_rank_that_skips_a_collective_is_named_and_restarts_the_job_only_if_asked(namespace, training):
    job = training(HOROVOD_STALL_CHECK_TIME_SECONDS="1")
    job.shell(1, "touch /dev/shm/skip")
    status = holdup(job, "RanksMissing")
    words = rf'Rank 3 \(pod {job.pod_name(1)} on node \S+\) has not submitted "allreduce.loss"\.'
    assert (status["holdup"]["ranks"], status["phase"]) == ([3], "Running")
    assert re.search(words, status["message"])
    assert re.search(words, job.until_event("RanksMissing"))
    job.until_logged(0, r"Missing ranks:\n.*3: \[allreduce.loss\]")
    job.until_logged(1, "in skip_the_loss")
    assert job.status() == status

    job.shell(1, "rm /dev/shm/skip")
    assert job.until("the stall to clear", lambda status: "holdup" not in status, 30)["restarts"] == 0
    job.until_event("RanksInStep")

    pods = status["pods"]
    namespace.kubectl(
        "patch", "hvd", "net", "--type=merge", '--patch={"spec":{"runtime":{"stallTimeoutSeconds":2}}}'
    )
    job.shell(1, "touch /dev/shm/skip")
    status = job.until_phase("Failed")
    assert (status["restarts"], status["pods"]) == (1, pods)
    assert [(each["reason"], each["rank"]) for each in status["incidents"]] == [("StallTimeout", 3)] * 2


def test_a_slow_rank_shows_in_the_status_the_metrics_and_a_timeline(
    operator, namespace, training, horovod, tmp_path
):
    job = training(ROUNDEL_STRAGGLER_SECONDS="3")
    job.shell(1, "touch /dev/shm/lag")
    status = job.until("rank 3", lambda status: status.get("holdup", {}).get("ranks") == [3], 60)
    assert status["holdup"]["reason"] == "RanksSlow"
    assert f"Rank 3 (pod {job.pod_name(1)} " in status["message"]
    job.until_event("RanksSlow")

    page = operator_page(operator, "/metrics")
    labels = f'horovodjob="net",namespace="{namespace.name}"'
    assert f"roundel_job_straggling{{{labels}}} 1" in page
    figures = {}
    for name, value in re.findall(rf'roundel_rank_(\w+){{{labels},rank="\d"}} (\S+)', page):
        figures.setdefault(name, []).append(float(value))
    documented = re.findall(r"`roundel_rank_(\w+)`", (REPOSITORY / "docs/monitoring.md").read_text())
    assert {name: len(ranks) for name, ranks in figures.items()} == dict.fromkeys(documented, 4)
    assert figures["wait_seconds_total"][3] < min(figures["wait_seconds_total"][:3])
    # The first two are those of hvd.init().
    assert figures["collective_bytes_total"][3] >= 400 * (figures["collectives_total"][3] - 2) > 0

    trace = tmp_path / "trace.json"
    command = "timeline", "net", "--seconds=1", f"--output={trace}"
    horovod(*command)
    events = json.loads(trace.read_text())
    assert {each["args"]["rank"] for each in events if each["name"] == "ALLREDUCE"} == {0, 1, 2, 3}
    assert {"name": "allreduce.loss"} in [each.get("args") for each in events]

    job.shell(1, "rm /dev/shm/lag")
    assert job.until("the straggler to clear", lambda status: "holdup" not in status, 60)["restarts"] == 0

    namespace.kubectl("patch", "hvd", "net", "--type=merge", '--patch={"spec":{"suspend":true}}')
    job.until_phase("Suspended")
    with pytest.raises(CommandFailed, match="only a running job has a timeline"):
        horovod(*command)
    assert json.loads(trace.read_text()) == events
