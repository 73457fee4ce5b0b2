"""DDP's buckets decide the order in which the ranks' gradients are added, and so their last bits.

DDP makes one pass with provisional buckets. A restart must begin with the final ones instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from horovod.torch._trainers.overrides import Overrides
from torch.nn.parallel import DistributedDataParallel

# The numbers of each bucket's parameters.
Layout = list[list[int]]


def final_layout(model: Any) -> Layout | None:
    """A collective, once `model` has taken a step."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel):
        return None
    ddp: Any = model
    # The next forward pass would do this.
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    reduced = (each for each in ddp._module_parameters if each.requires_grad)
    numbers = {each.data_ptr(): number for number, each in enumerate(reduced)}
    try:
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:
        # There is no room for the zeros, or a gradient is sparse. That costs only the last bits.
        return None
    return [[numbers.get(each.data_ptr(), -1) for each in bucket.parameters()] for bucket in buckets]


def begin_with(layout: Layout, overrides: Overrides) -> None:
    def assign(stock: Callable[..., Any], parameters: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        buckets, limits = stock(parameters, *args, **kwargs)
        if sorted(number for bucket in layout for number in bucket) != list(range(len(parameters))):
            return buckets, limits
        # DDP reverses them.
        return layout[::-1], [max(limits)] * len(layout)

    overrides.wrap(torch.distributed, "_compute_bucket_assignment_by_size", assign)
