"""hvd.init() on one machine, under mpirun, torchrun and the variables of srun."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.launchers import MPICH, OPEN_MPI, REPORT, reports, srun_double

on_both = pytest.mark.parametrize("mpirun", [OPEN_MPI, MPICH], ids=["Open MPI", "MPICH"])


def under(launcher, source, **variables):
    command = [*launcher, sys.executable, "-c", textwrap.dedent(source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=os.environ | variables, text=True, timeout=120, **pipes)
    return done.returncode, done.stdout


def on_one_host(size):
    return [[rank, size, rank, size, 0, 1] for rank in range(size)]


@on_both
def test_ranks_meet_under_mpirun_again_after_shutdown_and_mpi4py_may_come_later(mpirun):
    source = f"""{REPORT}
assert hvd.mpi_built() and hvd.mpi_enabled() and hvd.mpi_threads_supported() and not hvd.gloo_enabled()
from mpi4py import MPI
world = MPI.COMM_WORLD
assert world.allreduce(1) == 3 and world.rank == hvd.rank()
hvd.shutdown()
hvd.init(comm=[1] if world.rank == 1 else [2, 0])
assert hvd.allgather(numpy.array([world.rank])).tolist() == ([1] if world.rank == 1 else [2, 0])
"""
    code, output = under([*mpirun, "-np", "3"], source)
    assert (code, reports(output)) == (0, on_one_host(3)), output


@on_both
def test_mpi4py_may_come_first_and_lend_its_communicators(mpirun):
    source = """
        from mpi4py import MPI
        import numpy, horovod.numpy as hvd
        world = MPI.COMM_WORLD
        half, mine = world.Split(world.rank % 2), numpy.array([world.rank])
        peers, parity = [1] if world.rank == 1 else [0, 2], hvd.ProcessSet(half)
        hvd.init(process_sets=[parity])
        assert hvd.allgather(mine, process_set=parity).tolist() == parity.ranks == peers
        hvd.barrier()
        hvd.shutdown()
        hvd.init(comm=half)
        assert hvd.allgather(mine).tolist() == peers and hvd.rank() == half.rank
        hvd.shutdown()
        print("total", world.allreduce(1))
    """
    code, output = under([*mpirun, "-np", "3"], source)
    assert (code, output.count("total")) == (0, 3), output


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        ("from mpi4py import MPI", "hvd.init()", "ValueError"),
        ("hvd.init()", "from mpi4py import MPI", "ImportError"),
    ],
)
def test_an_mpi4py_that_knows_of_no_other_rank_is_refused_unless_it_starts_no_mpi(first, second, error):
    source = f"import horovod.numpy as hvd\n{first}\n{second}\nhvd.barrier()"
    code, output = under(["horovodrun", "-np", "2"], source)
    assert code == 1 and f"{error}: mpi4py takes this process for the only one" in output
    assert under(["horovodrun", "-np", "2"], source, MPI4PY_RC_INITIALIZE="0") == (0, "")


def test_mpi4py_of_another_mpi_than_the_launchers_is_refused():
    code, output = under(
        [MPICH[-1], "-np", "2"], f"from mpi4py import MPI\n{REPORT}", MPI4PY_LIBMPI="libmpi.so.40"
    )
    assert code != 0 and "mpi4py takes this process for the only one" in output


def test_the_library_beside_mpirun_is_found_although_the_system_has_another():
    code, output = under([MPICH[-1], "-np", "2"], REPORT)
    assert (code, reports(output)) == (0, on_one_host(2)), output


def test_a_library_of_the_other_family_is_refused():
    code, output = under([*MPICH, "-np", "2"], REPORT, ROUNDEL_MPI_LIBRARY="libmpi.so.40")
    assert code != 0 and "does not go with MPICH's launcher" in output


def test_a_rank_that_never_comes_to_mpi_ends_the_job():
    source = f"import os, time\nif os.environ['OMPI_COMM_WORLD_RANK'] == '1': time.sleep(600)\n{REPORT}"
    code, output = under([*OPEN_MPI, "-np", "2"], source, HOROVOD_START_TIMEOUT="1")
    assert code != 0 and "rank 0 gives up: some rank did not call hvd.init() within 1 s" in output


def test_an_error_on_one_rank_ends_an_mpi_job_whose_other_rank_is_busy():
    source = f"{REPORT}\nimport time\nassert hvd.rank() == 0, 'no labels'\ntime.sleep(600)"
    code, output = under([*MPICH, "-np", "2"], source)
    assert code != 0 and "no labels" in output


def test_ranks_meet_under_torchrun_beside_torch_distributed():
    source = f"""{REPORT}
import torch.distributed
torch.distributed.init_process_group("gloo")
hvd.shutdown()
hvd.init()
assert hvd.size() == torch.distributed.get_world_size() and not hvd.mpi_enabled()
torch.distributed.destroy_process_group()
"""
    flags = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    flags += " --no-python"
    code, output = under(
        [sys.executable, "-m", "torch.distributed.run", *flags.split()], source, GLOO_SOCKET_IFNAME="lo"
    )
    assert (code, reports(output)) == (0, on_one_host(2)), output


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Under srun, Roundel keeps a key there."""
    monkeypatch.setenv("HOME", str(tmp_path))


def tasks(ranks, size, source=REPORT, **variables):
    started = [
        subprocess.Popen(
            [*srun_double(rank, size, "localhost", str(size)), sys.executable, "-c", source],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in ranks
    ]
    return [task.communicate()[0] for task in started]


def test_the_tasks_of_a_step_meet_twice():
    outputs = tasks(range(2), 2, f"{REPORT}\nhvd.shutdown()\n{REPORT}")
    assert reports("".join(outputs)) == sorted(on_one_host(2) * 2), outputs


def test_under_srun_the_job_id_alone_lets_nobody_in(tmp_path):
    (tmp_path / "stranger").mkdir()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(tasks, [0], 2, HOROVOD_START_TIMEOUT="5")
        (stranger,) = tasks([1], 2, HOME=str(tmp_path / "stranger"), HOROVOD_START_TIMEOUT="3")
    assert "Set HOROVOD_SECRET_KEY" in stranger and "did not call hvd.init()" in waiting.result()[0]
    key = tmp_path / ".roundel/key"
    assert key.stat().st_mode & 0o777 == 0o600 and len(key.read_text()) == 64
    key.chmod(0o644)
    assert "others may read or change it" in tasks([0], 2)[0]


def test_a_batch_script_is_one_rank_and_says_so():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
    output = under([], REPORT, **batch)[1]
    assert reports(output) == on_one_host(1) and "runs alone, in a Slurm job of 8 tasks" in output


@pytest.mark.parametrize(
    ("ranks", "words"),
    [([0], "ranks 1, 2 did not call hvd.init() within 1 s"), ([1], "Rank 0 was not found within 1 s")],
)
def test_a_task_that_never_comes_is_named(ranks, words):
    assert words in tasks(ranks, 3, HOROVOD_START_TIMEOUT="1")[0]


def test_a_task_without_the_secret_key_is_not_let_in():
    source = f"import os; os.environ['HOROVOD_SECRET_KEY'] = os.environ['SLURM_PROCID']\n{REPORT}"
    first, second = tasks(range(2), 2, source, HOROVOD_START_TIMEOUT="1")
    assert "rank 1 did not call hvd.init()" in first and "Rank 0 was not found" in second


def test_comm_chooses_ranks_under_horovodrun_and_a_bad_one_is_named(run):
    source = """
        import glob, os, time, numpy, pytest, horovod.numpy as hvd
        me = int(os.environ["HOROVOD_RANK"])
        for comm, words in [("01", "a list of ranks"), ([me, me], "distinct"), ([me, 3], "from 0 to 2"),
                            ([(me + 1) % 3], "is not in comm")]:
            pytest.raises(ValueError, hvd.init, comm).match(words)
        pytest.raises(ValueError, hvd.mpi_threads_supported).match("not enabled")
        hvd.init([1] if me == 1 else [2, 0])
        # Both jobs are open at once, and each has a rank 0.
        open(f"started-{me}", "w").close()
        while len(glob.glob("started-*")) < 3:
            time.sleep(0.01)
        print(hvd.rank(), hvd.local_rank(), hvd.allgather(numpy.array([me])))
    """
    code, output = run(3, source)
    expected = ["[0]<stdout>:1 1 [2 0]", "[1]<stdout>:0 0 [1]", "[2]<stdout>:0 0 [2 0]"]
    assert (code, sorted(output.splitlines())) == (0, expected)
