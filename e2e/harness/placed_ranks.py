"""What the tests of Ray and Spark have their ranks do, and how they check it."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from harness.cluster import eventually

HOSTS = ["node1", "node2"]
# Each host declares two GPUs, and has none.
GPUS = {"node1": ["4", "5"], "node2": ["6", "7"]}
STEPS = 20


def require_no_route_out() -> None:
    """Ray asks cloud metadata services and public DNS by itself."""
    routes = subprocess.check_output(["ip", "-4", "route"], text=True).splitlines()
    if socket.gethostname() not in HOSTS or [route.split()[0] for route in routes] != ["192.0.2.0/24"]:
        raise RuntimeError(
            "Run this through test_ray_and_spark.py, which gives it a network with no route out."
        )


def describe() -> dict[str, Any]:
    import horovod.numpy as hvd

    hvd.init()
    names = ["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"]
    place = [getattr(hvd, name)() for name in names]
    assert place == [int(os.environ[f"HOROVOD_{name.upper()}"]) for name in names]
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
    return {"place": place, "host": socket.gethostname(), "pid": os.getpid(), "environment": dict(os.environ)}


def train(ranks: int) -> list[float]:
    """The weights after training on `ranks` shares of each batch. A job of one rank takes them all."""
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.manual_seed(hvd.rank())
    model = torch.nn.Linear(4, 1, bias=False)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.05))
    for batch in torch.randn(STEPS, 8 * ranks, 4, generator=torch.Generator().manual_seed(0)):
        share = batch.chunk(hvd.size())[hvd.rank()]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(share), share.sum(1, keepdim=True)).backward()
        optimizer.step()
    hvd.shutdown()
    return model.weight.flatten().tolist()


def fail(how: str, folder: Path) -> None:
    """Ranks note their processes in `folder`. Then rank 1 fails, while rank 0 waits and the rest sleep."""
    import horovod.numpy as hvd

    rank = int(os.environ["HOROVOD_RANK"])
    if how == "raise before init" and rank == 1:
        _note_processes(folder)
        raise KeyError("no such column")
    hvd.init()
    _note_processes(folder)
    hvd.barrier()
    if rank == 0:
        hvd.barrier()
    elif rank == 1 and how == "raise":
        raise KeyError("no such column")
    elif rank == 1 and how.startswith("kill"):
        os.kill(os.getppid() if how == "kill the task" else os.getpid(), signal.SIGKILL)
    time.sleep(600)


def _note_processes(folder: Path) -> None:
    """A forked child is like a data loader's worker. Its own child is beyond the reach of Ray and Spark."""
    if (child := os.fork()) == 0:
        (folder / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
        time.sleep(600)
        os._exit(0)
    for pid in (os.getpid(), child):
        (folder / str(pid)).touch()
    children = Path(f"/proc/{child}/task/{child}/children")
    eventually("the grandchild", lambda: (pid := children.read_text().strip()) and (folder / pid).exists())


def noted_processes(folder: Path) -> list[int]:
    return [int(file.name) for file in folder.iterdir()]


def wait_until_gone(pids: list[int]) -> None:
    assert pids
    eventually(
        f"the end of {pids}", lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), seconds=30
    )


def kill_caller_and_wait_until_gone(script: str, folder: Path) -> None:
    """`script` must have two ranks call `fail("never", folder)`. Each of them notes three processes."""
    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        try:
            eventually("the ranks", lambda: len(noted_processes(folder)) == 6)
        finally:
            caller.kill()
    wait_until_gone(noted_processes(folder))
