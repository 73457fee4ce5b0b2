"""`kubectl horovod`, called through kubectl. What needs no cluster is tested in its crate."""

import json
import re
import subprocess

import pytest

from harness import cluster, manifests
from harness.cluster import REPOSITORY, CommandFailed, eventually
from harness.job import Job


@pytest.fixture
def run(horovod, tmp_path):
    def run(script, *arguments):
        (tmp_path / "net.sh").write_text(script)
        return horovod("run", str(tmp_path / "net.sh"), "--image", manifests.busybox_image(), *arguments)

    return run


def test_a_script_runs_with_its_files_and_arguments_and_its_logs_are_merged(
    namespace, horovod, run, tmp_path
):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/my data.txt").write_text("included")
    script = """#!/bin/sh\r
        cp lib/* copy-$HOROVOD_RANK\r
        echo "rank $HOROVOD_RANK: $(cat copy-$HOROVOD_RANK) $NOTE $1"\r
        [ $HOROVOD_RANK != 0 ] || { sleep 1; echo last; }\r
    """
    flags = "--replicas=2", "--slots-per-worker=2", f"--include={tmp_path / 'lib'}", "--env=NOTE=$$"
    followed = run(script, *flags, "--follow", "--", "$(NOTE); ls").splitlines()
    lines = [f"rank {rank}: included $$ $(NOTE); ls" for rank in range(4)]
    expected = [f"[{rank}] {line}" for rank, line in enumerate(lines)] + ["[0] last"]
    merged = horovod("logs", "net").splitlines()
    for log in followed, merged:
        assert sorted(line for line in log if "roundel:" not in line) == sorted(expected)
    assert merged[-1] == "[0] last"

    of_rank_3 = horovod("logs", "hvd/net", "--rank=3").splitlines()
    assert sorted(of_rank_3) == [lines[3], "roundel: starting rank 3 of 4, attempt 1"]
    assert horovod("logs", "net", "--rank=0", "--tail=1", "--follow") == "last\n"
    pod = Job(namespace, "net").pod_name(1)
    assert re.search(rf"(?s)Phase: +Complete\n.*\n2-3 +{pod} +\w", horovod("status", "net"))
    for arguments, cause in [
        (["logs", "net", "--rank=4"], "Its ranks are 0 to 3"),
        (["logs", "net", "--max-log-requests=1"], "2 pods are over the limit of 1"),
        (["status", "other"], 'has no HorovodJob "other"'),
        (["status", "net", "--context=absent"], "absent"),
    ]:
        with pytest.raises(CommandFailed, match=f"error: .*{cause}"):
            horovod(*arguments)
    with pytest.raises(CommandFailed, match="exists already"):
        run("true")

    (code,) = namespace.get("configmaps", "--selector=roundel.dev/job=net")["items"]
    (owner,) = code["metadata"]["ownerReferences"]
    assert owner["uid"] == namespace.get("hvd", "net")["metadata"]["uid"]


def test_a_failure_sets_the_exit_code_and_status_says_why_a_job_fails_or_waits(namespace, horovod, run):
    run("true", "--name=large", "--gpus=200")
    with pytest.raises(CommandFailed, match=r"(?s)\[0\] no labels\n.*error: the job is Failed"):
        # A log keeps the order only within a stream, and the agent's lines are on stderr.
        run("echo no labels >&2; exit 3", "--backoff-limit=0", "--follow")
    failed = r"(?s)Failed \(BackoffLimitExceeded\).*Rank 0 .* exited with code 3.*no labels"
    assert re.search(failed, horovod("status", "net"))
    assert horovod("logs", "net", "--tail=1") == "[0] no labels\n"
    assert re.search("(?s)connected to the operator.*starting rank 0", horovod("logs", "net", "--rank=0"))
    with pytest.raises(CommandFailed, match="has held rank 1"):
        horovod("logs", "net", "--rank=1")

    eventually("the cause", lambda: "Insufficient nvidia.com/gpu" in horovod("status", "large"))
    with pytest.raises(CommandFailed, match=r"no pod of the job has a log. It is Pending \(Unschedulable\)"):
        horovod("logs", "large")


def test_one_rank_is_followed_into_the_pod_that_takes_it_over(namespace, horovod, submit, python_job):
    source = """
        import os, time, horovod.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            while True:
                state.commit()
                print("rank", hvd.rank(), "on", os.uname().nodename)
                time.sleep(0.1)

        train(hvd.elastic.TorchState(step=0))
    """
    job = submit(*python_job(source, replicas=2, minReplicas=1))
    job.until_logged(1, "rank 1 on net-1")
    assert set(re.findall("(?m)^rank .*", horovod("logs", "net", "--rank=1"))) == {"rank 1 on net-1"}
    follow = ["timeout", "90", "kubectl", "horovod", "logs", "net", "-n", namespace.name, "--rank=0", "-f"]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        ranks = (line.strip() for line in follower.stdout if line.startswith("rank"))
        assert next(ranks) == "rank 0 on net-0"
        namespace.kubectl("delete", "pod", job.pod_name(0), "--wait=false")
        assert "rank 0 on net-1" in ranks
        assert re.search(r"(?s)\[1\] rank 1 on net-1\n.*\[0\] rank 0 on net-1\n", horovod("logs", "net"))
        namespace.kubectl("delete", "hvd", "net", "--wait=false")
        assert (follower.communicate()[1].splitlines()[-1], follower.returncode) == (
            "error: the job net was deleted",
            1,
        )


def test_the_api_server_takes_a_converted_job_and_a_dry_run_with_their_text_intact(namespace, horovod, run):
    def accepted(text):
        return json.loads(
            namespace.kubectl("create", "--dry-run=server", "-ojsonpath={.spec}", "-f-", stdin=text)
        )

    sample = (REPOSITORY / "operator/kubectl/tests/mpijob.yaml").read_text()
    spec = accepted(cluster.run("kubectl", "horovod", "convert", stdin=sample))
    assert (spec["replicas"], spec["slotsPerWorker"]) == (4, 2)
    assert spec["template"]["spec"]["containers"][0]["command"][-1] == "no"

    largest = sample.replace("v2beta1", "v1alpha2").replace("replicas: 4", "replicas: 4096")
    largest = largest.replace('"8"', '"8192"').replace("replicas: 1", "restartPolicy: ExitCode")
    spec = accepted(cluster.run("kubectl", "horovod", "convert", stdin=largest))
    assert (spec["replicas"], spec["podFailurePolicy"]["rules"][0]["action"]) == (4096, "FailJob")

    words = ["y", "off", "~", "010", "0o7", "1e3", "1_0", "1:30", "2030-01-01", "", " a\n b", "<<", "x " * 99]
    spec = accepted(run("true", "--dry-run=client", "--", *words))
    assert spec["template"]["spec"]["containers"][0]["command"][2:] == words
