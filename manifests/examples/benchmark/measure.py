"""Measures this cluster's allreduce in a few seconds, and checks each result."""

import os
import statistics
import time

import horovod.torch as hvd
import torch

hvd.init()
# PyTorch's image asks to see all GPUs, which can show a pod that has none of its own those of other jobs.
sees_foreign_gpus = "ROUNDEL_JOB_UID" in os.environ and os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
on_gpu = not sees_foreign_gpus and torch.cuda.is_available()
device = torch.device("cuda", hvd.local_rank()) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
lines = [
    f"{hvd.size()} ranks on {hvd.cross_size()} workers, {device.type}",
    "     bytes  median µs  GB/s on a link",
]
for size in [4, 4 << 10, 256 << 10, 4 << 20, 64 << 20]:
    tensor, seconds = torch.ones(size // 4, device=device), []
    if not bool((hvd.allreduce(tensor, op=hvd.Sum) == hvd.size()).all()):
        raise SystemExit(f"The sum of {size} bytes is wrong.")
    for _ in range(9 if size > 1 << 20 else 99):
        started = time.perf_counter()
        hvd.allreduce_(tensor)
        seconds.append(time.perf_counter() - started)
    slowest = float(hvd.allreduce(torch.tensor(statistics.median(seconds)), op=hvd.Max))
    # What a ring must send over each link.
    sent = 2 * size * (hvd.size() - 1) / hvd.size()
    lines.append(f"{size:>10,} {slowest * 1e6:>10,.0f} {sent / slowest / 1e9:>15.3f}")
if hvd.rank() == 0:
    print("\n".join(lines))
