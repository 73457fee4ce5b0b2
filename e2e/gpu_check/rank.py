"""One rank of one stage."""

import sys

import horovod.torch as hvd
import torch

from gpu_check import benchmarks, correctness, hardware


def probe() -> None:
    assert hvd.allreduce(torch.ones(1 << 20, device=hardware.DEVICE), op=hvd.Sum).sum() == hvd.size() << 20


STAGES = {
    "probe": [probe],
    "reductions": [correctness.reductions],
    "correctness": [
        correctness.reductions,
        correctness.rounding,
        correctness.movement,
        correctness.streams,
        correctness.training,
    ],
    "recovery": [correctness.recovery],
    "benchmarks": [benchmarks.run],
}

if __name__ == "__main__":
    hardware.claim()
    hvd.init()
    for part in STAGES[sys.argv[1]]:
        part()
    hvd.barrier()
