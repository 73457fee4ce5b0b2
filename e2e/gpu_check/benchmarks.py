"""Roundel beside torch.distributed, in the same processes and taking turns."""

import functools
import os
import statistics
import time
from collections.abc import Callable

import horovod.torch as hvd
import torch
import torch.distributed as dist

from gpu_check.hardware import DEVICE, REHEARSAL, peer_group, report, synchronize
from gpu_check.resnet import resnet50

MIN_BANDWIDTH_RATIO = 0.98
TURNS, TURN_SECONDS = (1, 0.001) if REHEARSAL else (7, 0.15)
MEBIBYTES = [1] if REHEARSAL else [1, 4, 16, 64, 256]
BATCH = (2, 3, 32, 32) if REHEARSAL else (64, 3, 224, 224)


def _seconds(call: Callable[[], object], calls: int) -> float:
    """Of one call, on the slowest rank."""
    synchronize()
    hvd.barrier()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return float(max(hvd.allgather_object((time.perf_counter() - started) / calls)))


def _compare(title: str, ours: Callable[[], object], theirs: Callable[[], object], target: float) -> None:
    warm = [[_seconds(call, 1 if REHEARSAL else 3) for _ in range(2)][-1] for call in (ours, theirs)]
    calls = int(TURN_SECONDS / max(warm)) + (1 if REHEARSAL else 3)
    turns = [(_seconds(ours, calls), _seconds(theirs, calls)) for _ in range(TURNS)]
    ratio = statistics.median(peer / own for own, peer in turns)
    own, peer = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    judgement = f", target {target}: {'met' if ratio >= target else 'MISSED'}" if target else ""
    report(f"{title}: {own:.3f} ms, torch.distributed {peer:.3f} ms, ratio {ratio:.2f}{judgement}")


def _trainer(with_ddp: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    model = resnet50(shortened=REHEARSAL).to(device=DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    if with_ddp:
        model = torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    images = torch.randn(BATCH, device=DEVICE).contiguous(memory_format=torch.channels_last)
    labels = torch.zeros(BATCH[0], dtype=torch.long, device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, enabled=not REHEARSAL):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


@peer_group()
def run() -> None:
    torch.backends.cudnn.benchmark = True
    with_roundel, with_ddp = _trainer(with_ddp=False), _trainer(with_ddp=True)
    for early in ["0"] if REHEARSAL else ["1", "0"]:
        hvd.shutdown()
        os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = early
        hvd.init()
        report(f"{hvd.size()} ranks, early completion {early}. Above a ratio of 1, Roundel is faster.")
        for mebibytes in MEBIBYTES:
            tensor = torch.zeros(mebibytes << 18, device=DEVICE)
            # The default is measured, since an average may cost NCCL more than a sum.
            ours, theirs = (
                functools.partial(hvd.allreduce_, tensor),
                functools.partial(dist.all_reduce, tensor),
            )
            _compare(
                f"allreduce of {mebibytes} MiB", ours, theirs, MIN_BANDWIDTH_RATIO if mebibytes >= 4 else 0
            )
        _compare("ResNet-50 step", with_roundel, with_ddp, 1)
