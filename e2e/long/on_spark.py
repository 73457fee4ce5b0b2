"""`horovod.spark.run` on two executors of two cores. test_ray_and_spark.py starts Spark, and runs this."""

import io
import os
import re
import sys

import horovod.spark
import pytest
from horovod.spark.task import get_available_devices
from pyspark import SparkConf, SparkContext

from harness import placed_ranks
from harness.cluster import eventually
from harness.placed_ranks import (
    GPUS,
    describe,
    fail,
    kill_caller_and_wait_until_gone,
    noted_processes,
    train,
    wait_until_gone,
)

SETTINGS = {
    "spark.master": "spark://node1:7077",
    "spark.app.name": "tests",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.executor.resource.gpu.amount": "2",
    "spark.task.resource.gpu.amount": "1",
    "spark.executorEnv.PYTHONPATH": os.environ["PYTHONPATH"],
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.cores.max": "4",
}


@pytest.fixture(scope="module", autouse=True)
def isolation():
    placed_ranks.require_no_route_out()


@pytest.fixture(scope="module")
def context():
    with SparkContext(conf=SparkConf().setAll(SETTINGS.items())) as context:
        yield context


@pytest.fixture
def spark(context):
    yield context
    eventually("Spark to be idle", lambda: not context.statusTracker().getActiveJobsIds(), seconds=30)


def test_without_a_context_it_asks_for_one():
    with pytest.raises(RuntimeError, match="needs a SparkContext"):
        horovod.spark.run(describe, num_proc=2)


def test_ranks_on_two_executors_train_as_one_process_does(spark):
    weights = horovod.spark.run(train, kwargs={"ranks": 3}, num_proc=3)
    assert weights == [weights[0]] * 3
    assert weights[0] == pytest.approx(horovod.spark.run(train, (3,), num_proc=1)[0], abs=1e-5)


def test_ranks_go_host_by_host_and_each_finds_its_gpu_at_its_local_rank(spark):
    eventually("both executors", lambda: spark.defaultParallelism == 4)
    found = horovod.spark.run(
        lambda: (describe(), get_available_devices()), env={"COLOUR": "red"}, nics={"eth0"}
    )
    assert [rank["place"] for rank, _ in found] == [[n, 4, n % 2, 2, n // 2, 2] for n in range(4)]
    for rank, devices in found:
        assert sorted(rank["environment"]["CUDA_VISIBLE_DEVICES"].split(",")) == GPUS[rank["host"]]
        assert devices == [str(rank["place"][2])]
        assert rank["environment"]["COLOUR"] == "red" and rank["environment"]["HOROVOD_GLOO_IFACE"] == "eth0"
    wait_until_gone([rank["pid"] for rank, _ in found])


def test_output_reaches_the_driver_and_results_may_be_large(spark, tmp_path):
    (tmp_path / "shipped.py").write_text("WORD = 'hello'")
    spark.addPyFile(str(tmp_path / "shipped.py"))

    def talk(payload):
        import shipped

        print(shipped.WORD)
        os.write(2, b"caf\xe9")
        return payload

    stdout, stderr, payload = io.StringIO(), io.StringIO(), bytes(3 << 20)
    assert horovod.spark.run(talk, (payload,), num_proc=2, stdout=stdout, stderr=stderr) == [payload] * 2
    assert sorted(stdout.getvalue().splitlines()) == ["[0]<stdout>:hello", "[1]<stdout>:hello"]
    assert "[1]<stderr>:caf\ufffd\n" in stderr.getvalue()
    stdout, stderr = io.StringIO(), io.StringIO()
    horovod.spark.run(
        print, num_proc=1, stdout=stdout, stderr=stderr, verbose=2, prefix_output_with_timestamp=True
    )
    assert re.fullmatch(r".*\d\d:\d\d:\d\d \d{4}\[0\]<stdout>:\n", stdout.getvalue())
    assert "Rank 0 runs on node" in stderr.getvalue()


@pytest.mark.parametrize(
    "how, words",
    [
        ("raise", r"raised an exception:\nTraceback.*in fail\n.*KeyError: 'no such column'"),
        ("raise before init", "raised an exception.*KeyError"),
        ("kill", r"was ended by signal 9"),
        ("kill the task", "was lost with its Spark task"),
    ],
)
def test_a_failure_reaches_the_caller_and_leaves_no_process(how, words, spark, tmp_path):
    with pytest.raises(RuntimeError, match=rf"(?s)^Rank 1 on node\d {words}"):
        horovod.spark.run(fail, (how, tmp_path), num_proc=3)
    wait_until_gone(noted_processes(tmp_path))
    assert len(noted_processes(tmp_path)) <= 9, "Spark has run the function again"


@pytest.mark.parametrize(
    "fn, options, words",
    [
        (sys.exit, {}, "exited before its function had returned"),
        (lambda: (each for each in "a"), {}, "cannot pickle 'generator'"),
        (print, {"executable": "/no/python"}, "could not be started.*/no/python"),
    ],
)
def test_a_missing_result_is_explained(fn, options, words, spark):
    with pytest.raises(RuntimeError, match=words):
        horovod.spark.run(fn, num_proc=1, **options)


def test_a_job_that_does_not_fit_says_so_and_frees_its_tasks(spark):
    with pytest.raises(TimeoutError, match="4 of 5 tasks within 8 s"):
        horovod.spark.run(describe, num_proc=5, start_timeout=8)
    assert len(horovod.spark.run(describe, num_proc=4)) == 4


def test_a_killed_caller_leaves_no_process(tmp_path):
    script = f"""
import pathlib, pyspark, horovod.spark, harness.placed_ranks
context = pyspark.SparkContext("local[2]")
horovod.spark.run(harness.placed_ranks.fail, ("never", pathlib.Path("{tmp_path}")))
"""
    kill_caller_and_wait_until_gone(script, tmp_path)
