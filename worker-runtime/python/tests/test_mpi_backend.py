"""Collectives through the site's own MPI library."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import doubles
from harness.launchers import MVAPICH, OPEN_MPI

SUITES = [Path(__file__).parent / "on_ranks" / f"test_{name}.py" for name in ["collectives", "numpy"]]
MONITORED = ["--mca", "pml", "ob1,monitoring", "--mca", "pml_monitoring_enable", "1"]
MONITORED += ["--mca", "pml_monitoring_enable_output", "3"]


def run(launcher, ranks, *arguments, **variables):
    command = [*launcher, "-np", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | {"HOROVOD_CPU_OPERATIONS": "mpi", "OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def megabytes_sent(folder, ranks, source, **variables):
    """By rank 0 to rank 1, as Open MPI itself counts them. On standard output the ranks' counts would mix."""
    to_files = ["--mca", "pml_monitoring_filename", folder / "sent"]
    run([*OPEN_MPI, *MONITORED, *to_files], ranks, "-c", source, **variables)
    counts = (folder / "sent.0.prof").read_text()
    return int(re.search(r"^E\s+0\s+1\s+(\d+) bytes", counts, re.MULTILINE)[1]) >> 20


@pytest.mark.parametrize("launcher, ranks", [(OPEN_MPI, 3), (MVAPICH, 2)], ids=["Open MPI", "MVAPICH"])
def test_the_collective_suites_pass(launcher, ranks):
    # Only horovodrun sets HOROVOD_RANK.
    output = run(
        launcher, ranks, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "-k", "not agree_with", *SUITES
    )
    assert len(re.findall(r"\d+ passed", output)) == ranks


@pytest.mark.parametrize("backend, expected", [("MPI", 4), ("gloo", 0)])
def test_tensors_go_through_the_library_beside_mpi4py_and_among_the_ranks_of_comm(
    backend, expected, tmp_path
):
    source = """
from mpi4py import MPI
import horovod.numpy as hvd, numpy
world = MPI.COMM_WORLD
hvd.init(comm=world.Split(world.rank // 2))
handle = hvd.allreduce_async(numpy.full(1 << 20, world.rank, "float32"), op=hvd.Sum)
assert world.allreduce(1) == 3
assert set(hvd.synchronize(handle)) == {[1, 1, 2][world.rank]}
"""
    assert megabytes_sent(tmp_path, 3, source, HOROVOD_CPU_OPERATIONS=backend) == expected


def test_without_mpirun_the_setting_is_named_and_the_job_goes_on():
    output = run(["horovodrun"], 2, "-c", "import horovod.numpy as hvd; hvd.init(); hvd.barrier()")
    assert output.count("MPI is not used") == 1


@pytest.mark.long
@pytest.mark.parametrize("is_cuda_aware", [1, 0])
def test_gpu_memory_goes_straight_to_a_library_that_is_cuda_aware(is_cuda_aware, tmp_path):
    """Test doubles: CUDA's, whose device memory any library can read, and a claim in front of Open MPI."""
    claim, library = f"int MPIX_Query_cuda_support(void) {{ return {is_cuda_aware}; }}", tmp_path / "claim.so"
    link = ["-shared", "-fPIC", "-o", library, "-Wl,--no-as-needed", "-l:libmpi.so.40"]
    subprocess.run(["cc", "-xc", "-", *link], input=claim, text=True, check=True)
    source = f"""
import os
os.environ["GPU"] = os.environ["OMPI_COMM_WORLD_RANK"]
import horovod.dlpack as hvd, numpy
from framework_double import Array, driver
hvd.init()
for dtype in ["float32", "int64"]:
    array = Array(numpy.full(1 << 18, 1 + 2 * hvd.rank(), dtype), slow_by=50)
    assert set(hvd.allreduce_(array, prescale_factor=3).read()) == {{6}}
assert set(hvd.broadcast_(Array(numpy.full(1 << 17, hvd.rank())), 1).read()) == {{1}}
assert (driver.count("pinned") == 0) == {bool(is_cuda_aware)}
assert hvd.allreduce_(Array(numpy.ones(1, "float16")), op=hvd.Sum).read() == 2
"""
    variables = doubles.environment(tmp_path) | {
        "PYTHONPATH": doubles.python_path(),
        "ROUNDEL_MPI_LIBRARY": str(library),
        "ROUNDEL_NCCL_LIBRARY": "/absent.so",
    }
    assert megabytes_sent(tmp_path, 2, source, **variables) >= 3
