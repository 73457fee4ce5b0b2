"""One rank of the elastic benchmarks. It logs events as lines of JSON on the system's monotonic clock."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

FOLDER = Path(sys.argv[2])
LOG = os.open(FOLDER / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
# With this a step takes about 10 ms, and the ranks leave the cores to one that is starting.
COMPUTE_SECONDS = 0.008


def log(event: str, **details: object) -> None:
    line = {"event": event, "time": time.monotonic(), "pid": os.getpid(), **details}
    os.write(LOG, f"{json.dumps(line)}\n".encode())


def small_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))


def take_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    time.sleep(COMPUTE_SECONDS)
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()


def roundel(ballast_mebibytes: int) -> None:
    import horovod.torch as hvd

    hvd.init()
    log("init")
    if (loading := FOLDER / "loading-seconds").exists():
        time.sleep(float(loading.read_text()))
    model, ballast = small_model(), torch.nn.Module()
    for index in range(ballast_mebibytes // 32):
        ballast.register_buffer(f"part{index}", torch.rand(8 << 20))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    state = hvd.elastic.TorchState(model, optimizer, ballast=ballast)

    def timed(event: str, call: Callable[[], object]) -> None:
        started = time.monotonic()
        call()
        log(event, seconds=time.monotonic() - started, rank=hvd.rank())

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        log("entered", rank=hvd.rank())
        if ballast_mebibytes and hvd.broadcast_object((FOLDER / "time-transfer").exists()):
            timed("transfer", lambda: hvd.broadcast_parameters(ballast.state_dict(), 0))
        while not hvd.broadcast_object((FOLDER / "finish").exists()):
            take_step(model, optimizer)
            log("step", size=hvd.size(), rank=hvd.rank())
            timed("commit", state.commit)
        log("trained", rank=hvd.rank())

    train(state)
    log("returned")
    time.sleep(1)


def ddp() -> None:
    import horovod.torch as hvd
    import torch.distributed as dist

    dist.init_process_group("roundel")
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        log("entered", rank=dist.get_rank())
        while True:
            take_step(model, optimizer)
            log("step", size=dist.get_world_size(), rank=dist.get_rank())
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer))


def torchrun() -> None:
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)  # type: ignore[attr-defined]
    # Without a prefix, restarted ranks would read the addresses of the dead ones.
    prefixed = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=prefixed, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(small_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    log("entered", rank=rank)
    while True:
        take_step(model, optimizer)
        log("step", size=size, rank=rank)


if __name__ == "__main__":
    torch.set_num_threads(1)
    roundel(int(sys.argv[1])) if sys.argv[1].isdigit() else {"ddp": ddp, "torchrun": torchrun}[sys.argv[1]]()
