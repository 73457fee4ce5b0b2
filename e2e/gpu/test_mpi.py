"""GPU tensors under mpirun. A shim in front of Open MPI claims to know CUDA, and counts calls."""

import os
import subprocess
import sys

from harness import doubles
from harness.launchers import OPEN_MPI

SHIM = """
int allreduces, frees;
int PMPI_Allreduce(void *, void *, int, void *, void *, void *), PMPI_Comm_free(void *);
int MPIX_Query_cuda_support(void) { return 1; }
int MPI_Comm_free(void *comm) { return frees++, PMPI_Comm_free(comm); }
int MPI_Allreduce(void *from, void *to, int count, void *type, void *op, void *comm) {
    return allreduces++, PMPI_Allreduce(from, to, count, type, op, comm);
}
"""

SCRIPT = """
import ctypes, os
os.environ["GPU"] = os.environ["OMPI_COMM_WORLD_RANK"]
import horovod.dlpack as hvd, numpy
from framework_double import Array, driver
from horovod.common.process_sets import remove_process_set
hvd.init()
count = lambda name: ctypes.c_int.in_dll(ctypes.CDLL(os.environ["ROUNDEL_MPI_LIBRARY"]), name).value

assert hvd.allreduce_(Array([1.0]), op=hvd.Sum).read() == 2
assert set(hvd.allreduce_(numpy.ones(1 << 16), op=hvd.Sum)) == {2}
assert (count("allreduces"), driver.count("communicators")) == (1, 0)

first, frees = hvd.add_process_set([0]), count("frees")
if first.included():
    hvd.allreduce_(Array([1.0]), process_set=first)
remove_process_set(first)
assert count("frees") - frees == (hvd.rank() == 0)
"""


def test_mpi_takes_only_gpu_tensors_if_so_asked_and_frees_a_removed_sets_communicator(tmp_path):
    shim = tmp_path / "shim.so"
    link = ["-shared", "-fPIC", "-o", shim, "-Wl,--no-as-needed", "-l:libmpi.so.40"]
    subprocess.run(["cc", "-xc", "-", *link], input=SHIM, text=True, check=True)
    variables = doubles.environment(tmp_path) | {
        "PYTHONPATH": doubles.python_path(),
        "ROUNDEL_MPI_LIBRARY": str(shim),
        "HOROVOD_GPU_OPERATIONS": "MPI",
    }
    command = [*OPEN_MPI, "-np", "2", sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
