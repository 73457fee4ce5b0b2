"""`RayExecutor` on two nodes of two CPUs. test_ray_and_spark.py starts Ray, and runs this beside it."""

import os

import pytest
import ray
from horovod.common.exceptions import HorovodInternalError
from horovod.ray import RayExecutor
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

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


@pytest.fixture(scope="module", autouse=True)
def connection():
    placed_ranks.require_no_route_out()
    ray.init(address="node1:6379")
    yield
    ray.shutdown()


@pytest.fixture
def executor():
    made = []

    def executor(settings=None, **options):
        made.append(RayExecutor(RayExecutor.create_settings(**(settings or {})), **options))
        return made[-1]

    yield executor
    for each in made:
        each.shutdown()
    eventually("all CPUs to be free", lambda: ray.available_resources().get("CPU") == 4, seconds=30)


def test_ranks_on_two_nodes_train_as_one_process_does(executor):
    job = executor(num_workers=3)
    job.start()
    weights = job.run(train, kwargs={"ranks": 3})
    assert weights == [weights[0]] * 3
    job.shutdown()
    alone = executor(num_workers=1)
    alone.start()
    assert weights[0] == pytest.approx(alone.run(train, args=[3])[0], abs=1e-5)


def test_ranks_go_node_by_node_and_each_finds_its_gpu_at_its_local_rank(executor):
    job = executor({"nics": {"eth0"}}, num_hosts=2, num_workers_per_host=2, use_gpu=True)
    job.start(extra_env_vars={"COLOUR": "red", "RANK": "9"})
    ranks = job.run(describe)
    assert [rank["place"] for rank in ranks] == [[n, 4, n % 2, 2, n // 2, 2] for n in range(4)]
    for rank, (own,) in zip(ranks, job.run(ray.get_gpu_ids), strict=True):
        visible = rank["environment"]["CUDA_VISIBLE_DEVICES"].split(",")
        assert sorted(visible) == GPUS[rank["host"]] and visible[rank["place"][2]] == str(own)
        assert rank["environment"]["COLOUR"] == "red" and rank["environment"]["HOROVOD_GLOO_IFACE"] == "eth0"
    job.shutdown()
    wait_until_gone([rank["pid"] for rank in ranks])


def test_workers_keep_their_state_between_calls(executor):
    class Counter:
        def __init__(self, first, *, step):
            import horovod.numpy as hvd

            hvd.init()
            self.value, self.step = first + hvd.rank(), step

        def count(self):
            self.value += self.step
            return self.value

    job = executor(num_workers=2)
    job.start(Counter, [10], {"step": 100})
    with pytest.raises(RuntimeError, match="started already"):
        job.start()
    assert job.execute(lambda counter: counter.count()) == [110, 111]
    assert job.execute_single(lambda counter: counter.count()) == 210
    with pytest.raises(ZeroDivisionError):
        job.execute_single(lambda counter: 1 / 0)
    assert ray.get(job.run_remote(lambda: os.environ["HOROVOD_RANK"])) == ["0", "1"]
    assert job.execute(lambda counter: counter.value) == [210, 111]


@pytest.mark.parametrize("how", ["raise", "raise before init"])
def test_an_exception_reaches_the_caller_with_its_traceback(how, executor, tmp_path):
    job = executor(num_workers=3)
    job.start()
    with pytest.raises(KeyError) as caught:
        job.run(fail, [how, tmp_path])
    assert "rank 1" in str(caught.value) and 'raise KeyError("no such column")' in str(caught.value)
    wait_until_gone(noted_processes(tmp_path))
    with pytest.raises(RuntimeError, match=r"Call start\(\)"):
        job.run(describe)


def test_a_killed_worker_is_an_error_and_the_executor_can_start_again(executor, tmp_path):
    job = executor(num_workers=3)
    job.start()
    with pytest.raises(RuntimeError, match="Rank 1 has died"):
        job.run(fail, ["kill", tmp_path])
    wait_until_gone(noted_processes(tmp_path))
    job.start()
    assert [rank["place"][0] for rank in job.run(describe)] == [0, 1, 2]


def test_under_run_remote_a_peer_does_not_wait_for_a_rank_that_has_raised(executor, tmp_path):
    job = executor(num_workers=2)
    job.start()
    calls = job.run_remote(fail, ["raise", tmp_path])
    with pytest.raises(HorovodInternalError):
        ray.get(calls[0], timeout=60)
    with pytest.raises(KeyError):
        ray.get(calls[1])
    job.shutdown()
    wait_until_gone(noted_processes(tmp_path))


def test_a_rank_with_another_key_is_not_admitted(executor):
    def join():
        if os.environ["RANK"] == "1":
            os.environ["HOROVOD_SECRET_KEY"] = ""
        describe()

    job = executor({"timeout_s": 3}, num_workers=2)
    job.start()
    with pytest.raises(Exception, match="within 3 s"):
        job.run(join)


def test_a_job_that_does_not_fit_says_so(executor):
    with pytest.raises(TimeoutError, match=r"0 of 3 workers within 2 s.*node of its own.*'CPU': 4"):
        executor({"placement_group_timeout_s": 2}, num_hosts=3).start()


def test_the_callers_placement_group_is_used(executor):
    @ray.remote(num_cpus=1)
    def trial():
        job = RayExecutor(RayExecutor.create_settings(), num_workers=2)
        job.start()
        groups = job.run(lambda: ray.util.get_current_placement_group().id)
        job.shutdown()
        return groups

    group = ray.util.placement_group([{"CPU": 1}] * 3)
    within = PlacementGroupSchedulingStrategy(group, 0)
    assert ray.get(trial.options(scheduling_strategy=within).remote()) == [group.id] * 2
    ray.util.remove_placement_group(group)


def test_a_killed_caller_leaves_no_process(executor, tmp_path):
    script = f"""
import pathlib, ray, horovod.ray, harness.placed_ranks
ray.init(address="node1:6379")
job = horovod.ray.RayExecutor(horovod.ray.RayExecutor.create_settings(), num_workers=2)
job.start()
job.run(harness.placed_ranks.fail, ["never", pathlib.Path("{tmp_path}")])
"""
    kill_caller_and_wait_until_gone(script, tmp_path)
