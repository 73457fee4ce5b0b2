"""The GPU back end, unchanged, on several processes against the doubles."""

import re
import subprocess
from pathlib import Path

import pytest

from harness.cluster import REPOSITORY

PYTEST = ["-m", "pytest", "-xqs", "-p", "no:cacheprovider"]
BLOCKING = {"HOROVOD_ENABLE_ASYNC_COMPLETION": "0"}
THREE_HOSTS = "-np 3 --min-np 1 -H localhost,127.0.0.1,127.0.0.2"


@pytest.mark.parametrize(
    "flags, variables",
    [
        ("-np 2", {}),
        ("-np 3", BLOCKING | {"DOUBLE_NCCL_VERSION": "22501"}),
        ("-np 4 -H localhost:2,127.0.0.1:2", {"HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}),
        ("-np 3", {"GPU": "0"}),
    ],
    ids=["plain", "blocking on NCCL 2.25", "hierarchical", "shared GPU"],
)
def test_every_collective(on_doubles, flags, variables):
    code, output = on_doubles(flags, *PYTEST, str(Path(__file__).with_name("on_ranks")), **variables)
    assert code == 0, output
    assert len(re.findall(r"\d+ passed in", output)) == int(flags.split()[1])
    assert ("ranks 0 and 1 share a GPU" in output) == ("GPU" in variables)


@pytest.mark.parametrize("suite", ["test_collectives.py", "test_training.py"])
def test_the_pytorch_suites_pass_through_nccl(on_doubles, suite):
    path = REPOSITORY / "worker-runtime/python/tests/on_ranks" / suite
    # On a GPU an average divides first, so the smallest float16 does underflow.
    chosen = str(path), "-k", "not neither_overflows_nor_underflows"
    code, output = on_doubles("-np 2", *PYTEST, *chosen, PRETEND_GPU="1", ROUNDEL_REQUIRE_NCCL="1")
    assert code == 0 and len(re.findall(r"\d+ passed", output)) == 2, output


def test_early_completion_returns_while_the_gpu_is_busy(script):
    source = """
        hvd.init()
        hvd.allreduce_(Array([0]))
        array = Array([1], slow_by=1500)
        run_on_own_stream(array)
        event = driver.make("cuEventCreate", 0)
        driver.call("cuEventRecord", event, STREAM)
        assert driver.call("cuEventQuery", event) == 600, "the call waited for the GPU"
        assert array.read() == 2
    """
    code, output = script("-np 2", source)
    assert code == 0, output


@pytest.mark.parametrize(
    "variables, words",
    [
        ({"ROUNDEL_NCCL_LIBRARY": "/absent.so"}, "rank 0 has no NCCL: the NCCL at /absent.so cannot be used"),
        ({"DOUBLE_NCCL_VERSION": "21705"}, "is older than 2.18.1"),
        ({"GPU": "0"}, "ranks 0 and 1 share a GPU"),
        ({"ODD_VERSION": "1"}, "the versions of NCCL differ: 2.27.0 on rank 0, 2.27.1 on rank 1"),
    ],
)
def test_without_nccl_one_warning_says_why_unless_it_is_demanded(script, variables, words):
    source = """
        if "ODD_VERSION" in os.environ:
            os.environ["DOUBLE_NCCL_VERSION"] = f"2270{RANK}"
        for _ in range(2):
            hvd.init()
            print("initialized", file=sys.stderr)
            assert hvd.allreduce_(Array([1]), op=hvd.Sum).read() == 2
            hvd.shutdown()
    """
    code, output = script("-np 2", source, **variables)
    assert code == 0 and output.count("through host memory") == output.count(words) == 1, output
    if "ODD_VERSION" in variables:
        assert output.index(words) < output.index("[0]<stderr>:initialized")
    code, output = script("-np 2", source, ROUNDEL_REQUIRE_NCCL="1", **variables)
    assert code == 1 and "ROUNDEL_REQUIRE_NCCL is set, but" in output and words in output


def test_ranks_that_nccl_takes_for_separate_hosts_may_share_a_gpu(script):
    source = """
        os.environ["NCCL_HOSTID"] = str(RANK)
        hvd.init()
        assert hvd.allreduce_(Array([1]), op=hvd.Sum).read() == 2
    """
    assert script("-np 2", source, GPU="0", ROUNDEL_REQUIRE_NCCL="1") == (0, "")


@pytest.mark.parametrize("moment", ["in set-up", "in a collective"])
def test_a_peer_that_leaves_aborts_nccl_and_raises(script, moment):
    """The peer exits 0, so only its closed links tell."""
    source = f"""
        hvd.init()
        if "{moment}" == "in a collective":
            hvd.allreduce_(Array([0]))
        if RANK == 1:
            driver.plant("stall in set-up")
            start(Array([1], slow_by=60_000))
            time.sleep(1)
            os._exit(0)
        try:
            hvd.allreduce_(Array([1]), op=hvd.Sum)
        except hvd.HorovodInternalError as error:
            print(error, "aborts:", driver.count("aborts"), "left:", driver.count("communicators"))
    """
    code, output = script("-np 2", source, DOUBLE_NCCL_VERSION="21801")
    assert code == 0 and re.search(r"lost rank 1.* aborts: 1 left: 0", output), output


def test_communicators_whose_kernels_wait_behind_each_other_are_aborted_together(script):
    source = """
        hvd.init()
        sets = [hvd.global_process_set, hvd.add_process_set([0, 1])][: 2 - RANK // 2]
        [hvd.allreduce_(Array([0]), process_set=each) for each in sets]
        slow = 60_000 * (RANK == 1)
        calls = [start(Array([1], slow_by=slow), process_set_id=each.process_set_id) for each in sets]
        if RANK == 1:
            time.sleep(1)
            os._exit(0)
        try:
            calls[-1].wait()
            engine().synchronize()
        except hvd.HorovodInternalError:
            print("aborts:", driver.count("aborts"))
    """
    code, output = script("-np 3", source)
    assert code == 0 and "[0]<stdout>:aborts: 2" in output, output


ELASTIC = """
    from horovod.common._elastic_loop import run
    from horovod.common.elastic import ObjectState
    hvd.init()

    class State(ObjectState):
        def save(self):
            self.total = int(self.array.read()[0])
            super().save()

        def restore(self):
            super().restore()
            self.array = Array([self.total])

        def sync(self):
            hvd.broadcast_(self.array, 0)

    state = State(None, hvd.rank, total=0)
    state.array = Array([0])

    @run
    def train(state):
        while state.total < 20:
            state.array = Array([state.total + 1], slow_by=60_000 if dies(state.total) else 0)
            interfere(state.total)
            pending = start(state.array, MAX)
            if dies(state.total):
                time.sleep(0.5)
                os.kill(os.getpid(), 9)
            pending.wait()
            state.commit()

    train(state)
    print("total", state.total, "on", hvd.size(), "ranks after", driver.count("aborts"), "aborts")
"""


@pytest.mark.parametrize("variables", [BLOCKING, {}], ids=["blocking", "early"])
def test_survivors_abort_keep_their_commit_and_get_new_communicators(script, variables):
    fates = """
    interfere = lambda total: None
    dies = lambda total: (RANK, total) == (0, 5)
    """
    code, output = script(THREE_HOSTS, fates + ELASTIC, **variables)
    assert code == 0 and output.count("total 20 on 2 ranks after 1 aborts") == 2, output


def test_a_network_error_costs_a_membership_and_a_device_error_costs_the_process(script):
    fates = """
    faults = {(1, 3): "network", (2, 9): "device"}
    interfere = lambda total: (RANK, total) in faults and driver.plant(faults.pop((RANK, total)))
    dies = lambda total: False
    """
    code, output = script(THREE_HOSTS, fates + ELASTIC)
    assert code == 0 and output.count("total 20 on 2 ranks") == 2, output
    assert "The GPU has failed: CUDA error 700" in output and "going on without 127.0.0.2" in output, output


def test_a_network_that_carries_only_the_syncs_does_not_reset_for_ever(script):
    fates = """
    interfere = lambda total: (RANK, total) == (1, 1) and driver.plant("network for allreduces")
    dies = lambda total: False
    """
    code, output = script("-np 2 --min-np 1", fates + ELASTIC)
    assert code == 1 and "NCCL has failed 5 times in a row" in output, output
    assert "The GPU has failed" not in output


def test_cuda_errors_that_peers_cause_cost_only_memberships_while_commits_come_between(script):
    fates = """
    faults = dict.fromkeys(range(1, 6) if RANK == 1 else [], "peer's memory in the next collective")
    interfere = lambda total: total in faults and driver.plant(faults.pop(total))
    dies = lambda total: False
    """
    code, output = script("-np 2 --min-np 1", fates + ELASTIC)
    assert code == 0 and output.count("total 20 on 2 ranks after 5 aborts") == 2, output


def test_a_cuda_error_in_nccl_that_ruins_the_context_is_the_gpus_fault(script):
    source = """
        hvd.init()
        driver.plant("device in the next collective")
        hvd.allreduce_(Array([1]))
    """
    code, output = script("-np 1", source)
    assert code == 1 and re.search("The GPU has failed: CUDA error 700.*unhandled cuda error", output), output


@pytest.mark.parametrize(
    "flags, version, warnings",
    [("-np 2 --min-np 1", "22605", 1), ("-np 2 --min-np 1", "22703", 0), ("-np 2", "22605", 0)],
)
def test_an_elastic_job_is_warned_of_an_nccl_that_hangs_in_aborts(script, flags, version, warnings):
    code, output = script(flags, "hvd.init(); hvd.allreduce_(Array([1]))", DOUBLE_NCCL_VERSION=version)
    assert code == 0 and output.count("For an elastic job use 2.27.0 or later") == warnings, output


def test_waiting_for_a_collective_breaks_no_capture_of_a_graph(script):
    source = """
        hvd.init()
        pending = start(Array([1], slow_by=100))
        driver.plant("graph capture")
        pending.wait()
    """
    assert script("-np 1", source) == (0, "")


def test_the_toolkits_stub_does_not_hide_the_driver(script, tmp_path):
    stub = "int cuDriverGetVersion(int *version) { return 34; }"
    subprocess.run(
        ["cc", "-xc", "-", "-shared", "-o", tmp_path / "libcuda.so"], input=stub, text=True, check=True
    )
    assert script("-np 1", "hvd.init(); assert hvd.allreduce_(Array([3])).read() == 3") == (0, "")


def test_nothing_leaks_over_100_memberships(script):
    source = """
        def usage():
            kinds = ["communicators", "events", "streams", "allocations", "pinned", "modules"]
            held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            return [driver.count(kind) for kind in kinds] + held

        for membership in range(105):
            hvd.init()
            array = hvd.allreduce_(Array(np.ones(5, "int16")))
            assert len(hvd.allgather(array, array.empty).read()) == 10
            engine().barrier(0)
            if membership % 2:
                driver.plant("network")
                try:
                    hvd.allreduce_(array)
                    sys.exit("the fault went unnoticed")
                except hvd.HorovodInternalError:
                    pass
            hvd.shutdown()
            del array
            release_exports()
            if membership in (4, 104):
                time.sleep(0.5)
                print(usage())
        assert driver.count("aborts") >= 52
    """
    code, output = script("-np 2", source)
    usages = re.findall(r"\[0\]<stdout>:(.*)", output)
    assert code == 0 and len(usages) == 2 and usages[0] == usages[1], output
