"""Has `torch.compile` split its graphs as it does under DDP, so that buckets leave during the backward pass.

The gradients of one compiled graph all arrive at its end. The compiler splits only while a DDP module is
active, and asks nothing of that module but its size of buckets.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from horovod.torch import _backward
from horovod.torch._bucket_plan import FULL_GPU_BUCKET_BYTES
from torch.nn.parallel import DistributedDataParallel

# Each graph takes its time to compile, so on the CPU one has several buckets.
_HOST_GRAPH_BYTES = 8 << 20


@functools.cache
def split_graphs_while(has_gradients_to_send: Callable[[], bool]) -> None:
    # In an older PyTorch an export, which must stay one graph, cannot be told from training.
    if (is_exporting := getattr(torch.compiler, "is_exporting", None)) is None:
        return
    active_module = DistributedDataParallel._get_active_ddp_module

    def active_module_or_stand_in() -> object:
        is_training = torch.is_grad_enabled() and not (is_exporting() or _backward.is_compiled())
        if (module := active_module()) is not None or not (is_training and has_gradients_to_send()):
            return module
        is_on_gpu = torch.cuda.is_initialized()
        return SimpleNamespace(bucket_bytes_cap=FULL_GPU_BUCKET_BYTES if is_on_gpu else _HOST_GRAPH_BYTES)

    setattr(DistributedDataParallel, "_get_active_ddp_module", staticmethod(active_module_or_stand_in))  # noqa: B010
