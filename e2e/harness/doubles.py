"""The test doubles of libcuda and libnccl, from Python."""

import ctypes
import functools
import os
import subprocess
from pathlib import Path
from typing import Any

from harness.cluster import REPOSITORY

HOST_RUNS_DEFAULT_STREAM = "the host runs the default stream"


@functools.cache
def _built() -> Path:
    subprocess.run(
        ["cargo", "build", "--quiet", "--locked", "--package", "roundel-gpu-doubles"],
        cwd=REPOSITORY,
        check=True,
    )
    return REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/libgpu_doubles.so"


def environment(
    folder: Path, libraries: tuple[str, ...] = ("libcuda.so.1", "libnccl.so.2")
) -> dict[str, str]:
    """Under these variables, the product's own loader finds the doubles."""
    for name in libraries:
        (folder / name).symlink_to(_built())
    return {"LD_LIBRARY_PATH": str(folder), "DOUBLE_FOLDER": str(folder)}


def python_path() -> str:
    """Under this PYTHONPATH, a script finds the harness and the framework's double."""
    folders = [REPOSITORY / "e2e/gpu", REPOSITORY / "e2e", os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(folder) for folder in folders if folder)


class Driver:
    """Calls the doubles in one GPU's context."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.library = ctypes.CDLL("libcuda.so.1")
        self.library.double_count.restype = ctypes.c_int64

    def call(self, name: str, *arguments: Any) -> int:
        self.library.cuCtxPushCurrent_v2(ctypes.c_size_t(self.ordinal + 1))
        code = getattr(self.library, name)(
            *(ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments)
        )
        self.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_size_t()))
        return int(code)

    def make(self, name: str, *arguments: Any) -> int:
        made = ctypes.c_size_t()
        self.call(name, ctypes.byref(made), *arguments)
        return made.value

    def after(self, stream: int, name: str, *arguments: int) -> None:
        """Pass `name` an event at the end of `stream`, in the place of each -1."""
        event = self.make("cuEventCreate", 0)
        self.call("cuEventRecord", event, stream)
        self.call(name, *(event if each == -1 else each for each in arguments))
        self.call("cuEventDestroy_v2", event)

    def synchronize(self, stream: int) -> None:
        self.after(stream, "cuEventSynchronize", -1)

    def count(self, name: str) -> int:
        return int(self.library.double_count(name.encode()))

    def plant(self, fault: str) -> None:
        self.library.double_plant(fault.encode())

    def mend(self, fault: str) -> None:
        self.library.double_mend(fault.encode())


def pretend_torch_is_on_gpu(ordinal: int) -> None:
    """Send PyTorch's CPU tensors down the GPU's path. They know no stream, so the double waits for them."""
    from horovod._roundel import GpuStream
    from horovod.torch import _calls

    os.environ["DOUBLE_ANY_MEMORY"] = "1"
    Driver(ordinal).plant(HOST_RUNS_DEFAULT_STREAM)
    real_stream = _calls._current_stream
    vars(_calls).update(_current_stream=lambda tensor: real_stream(tensor) or GpuStream(ordinal, 0))
