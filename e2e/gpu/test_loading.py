"""Finding the real NCCL, and doing without CUDA."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import doubles
from harness.cluster import REPOSITORY

NVIDIA = Path(os.environ["ROUNDEL_TOOLS"], "nvidia")
OLDEST, NEWEST = (NVIDIA / release / "nvidia/nccl/lib" for release in ("oldest", "newest"))
REPORT = "from horovod.common._build import report; print(report())"


def output_of(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return result.stdout


def test_the_frameworks_nccl_comes_before_pips_and_pips_before_the_systems(tmp_path):
    doubles.environment(tmp_path, ("libcuda.so.1",))
    on_system = {"LD_LIBRARY_PATH": f"{tmp_path}:{OLDEST}"}
    in_pip = on_system | {"PYTHONPATH": NVIDIA / "newest"}
    loaded = f"import ctypes; ctypes.CDLL('{OLDEST}/libnccl.so.2'); {REPORT}"
    assert "[X] NCCL 2.18.1 (the system's copy)" in output_of("horovodrun", "-cb", **on_system)
    assert f"({NEWEST}/libnccl.so.2)" in output_of("horovodrun", "--check-build", **in_pip)
    assert "2.18.1 (the copy that was loaded already)" in output_of(sys.executable, "-c", loaded, **in_pip)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this GPU test is for machines that have none")
def test_without_cuda_nothing_panics_and_the_cause_is_named():
    report = output_of("horovodrun", "--check-build")
    assert (
        "[X] PyTorch" in report
        and "[ ] CUDA: no CUDA driver" in report
        and "[ ] NCCL: libnccl.so.2 is" in report
    )
    source = """
import horovod.dlpack as hvd
from horovod._roundel import DataType, GpuStream, Operation, ReduceOp, ReduceSpec, TensorRef
from horovod.common._basics import engine
from horovod.common._build import cuda_built, nccl_built
hvd.init()
print(cuda_built(), nccl_built())
on_gpu = TensorRef(None, 1, DataType.Uint8, [1], GpuStream(0, 0))
engine().run(Operation.allreduce(ReduceSpec(ReduceOp.Average)), [on_gpu], "x")
"""
    output = output_of(sys.executable, "-c", source)
    assert "False 0" in output and 'ValueError: allreduce "x": no CUDA driver' in output
    assert "PyTorch finds no GPU" in output_of(sys.executable, REPOSITORY / "e2e/gpu_check")


def test_the_users_choice_of_interface_wins(tmp_path):
    show = "horovodrun", "-np", "1", "sh", "-c", "echo ${NCCL_SOCKET_IFNAME-unset}"
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib\n")
    outputs = [output_of(*show), output_of(*show, NCCL_SOCKET_IFNAME="eth"), output_of(*show, HOME=tmp_path)]
    assert [output.split(":")[1] for output in outputs] == ["=lo\n", "eth\n", "unset\n"]
