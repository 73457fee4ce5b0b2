"""One rank of one stage."""

import sys

import horovod.torch as hvd
import torch
import torch.distributed as dist

from gpu_check import benchmarks, correctness, frameworks, hardware, training


def probe() -> None:
    assert hvd.allreduce(torch.ones(1 << 20, device=hardware.DEVICE), op=hvd.Sum).sum() == hvd.size() << 20


def peer_probe() -> None:
    """It calls nothing of Roundel's."""
    with hardware.peer_group():
        ones = torch.ones(1 << 20, device=hardware.DEVICE)
        dist.all_reduce(ones)
        assert ones.sum() == dist.get_world_size() << 20


PARTS = {
    "probe": [probe],
    "reductions": [correctness.reductions],
    "collectives": [
        correctness.reductions,
        correctness.rounding,
        correctness.movement,
        correctness.streams,
        correctness.dropped_tensors,
    ],
    "training": [
        training.ordinary_loops,
        training.channels_last,
        training.side_streams,
        training.compression,
        training.compiled,
        training.devices_of_synced_state,
        training.checkpoints,
    ],
    "graphs": [training.captured_step],
    "recovery": [training.recovery],
    "frameworks": [frameworks.cupy_arrays, frameworks.jax_arrays],
    "benchmarks": [benchmarks.run],
}

if __name__ == "__main__":
    hardware.claim()
    if sys.argv[1] == "peer_probe":
        peer_probe()
    else:
        hvd.init()
        for part in PARTS[sys.argv[1]]:
            print(part.__name__, flush=True)
            part()
        hvd.barrier()
