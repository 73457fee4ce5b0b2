"""Outside NCCL the host waits for the GPU. An abort ends those waits."""

import os
import subprocess
import sys

from harness import doubles
from harness.launchers import OPEN_MPI

STAGED = {"ROUNDEL_NCCL_LIBRARY": "/absent.so", "ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS": "1"}

SHUT_DOWN_MEANWHILE = """
import threading, time
timer, started = threading.Timer(2, hvd.shutdown), time.monotonic()
timer.start()
try:
    hvd.allreduce_(array)
except hvd.HorovodInternalError as error:
    timer.join()
    print("in time" if time.monotonic() - started < 50 else "late", error, flush=True)
"""


def test_a_shutdown_ends_a_staged_wait_and_leaves_the_gpu_usable(script):
    before = "hvd.init()\narray = Array([1], slow_by=100_000)"
    after = "assert driver.count('a copy to the host') == driver.count('pinned') == 0"
    code, output = script("-np 1", before + SHUT_DOWN_MEANWHILE + after, **STAGED)
    assert code == 0 and "in time Horovod has been shut down: this rank called shutdown()" in output, output


def test_a_peers_death_ends_a_staged_wait(script):
    source = """
        import threading
        from horovod.numpy import elastic
        hvd.init()

        @elastic.run
        def train(state):
            if hvd.size() == 2:
                hvd.allreduce_(Array([0]))
                if RANK == 1:
                    threading.Timer(2, os.kill, (os.getpid(), 9)).start()
                hvd.allreduce_(Array([1], slow_by=100_000), name="slow")

        started = time.monotonic()
        train(elastic.NumpyState(step=0))
        print("in time" if time.monotonic() - started < 50 else "late", "on", hvd.size(), "rank")
    """
    code, output = script("-np 2 --min-np 1 -H localhost,127.0.0.1", source, **STAGED)
    assert code == 0 and "in time on 1 rank" in output, output


def test_a_copy_that_outlasts_the_abort_timeout_costs_the_gpu_and_keeps_its_memory(script):
    before = "hvd.init()\narray = Array([1])\narray.read()\ndriver.plant('stall in copies')"
    after = """
assert driver.count("pinned") == 1
hvd.init()
try:
    hvd.allreduce_(array)
except hvd.HorovodInternalError as error:
    print(error, flush=True)
os._exit(0)  # The framework's double would free the array at exit.
"""
    code, output = script("-np 1", before + SHUT_DOWN_MEANWHILE + after, **STAGED)
    assert code == 0 and "in time" in output, output
    assert "The GPU has failed: an earlier collective could not be brought to an end" in output, output


def test_a_shutdown_ends_the_wait_before_a_cuda_aware_mpi(tmp_path):
    claim, library = "int MPIX_Query_cuda_support(void) { return 1; }", tmp_path / "claim.so"
    link = ["-shared", "-fPIC", "-o", library, "-Wl,--no-as-needed", "-l:libmpi.so.40"]
    subprocess.run(["cc", "-xc", "-", *link], input=claim, text=True, check=True)
    before = """
import os
os.environ["GPU"] = os.environ["OMPI_COMM_WORLD_RANK"]
import horovod.dlpack as hvd
from framework_double import Array, driver
hvd.init()
hvd.allreduce_(Array([0.0]))
assert driver.count("pinned") == driver.count("communicators") == 0
array = Array([1.0], slow_by=100_000)
"""
    variables = doubles.environment(tmp_path) | {
        "PYTHONPATH": doubles.python_path(),
        "ROUNDEL_MPI_LIBRARY": str(library),
        "HOROVOD_GPU_OPERATIONS": "MPI",
    }
    command = [*OPEN_MPI, "-np", "2", sys.executable, "-c", before + SHUT_DOWN_MEANWHILE]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and result.stdout.count("in time") == 2, result.stdout + result.stderr
