"""How an optimizer's gradients are reduced."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from horovod.common._calls import Reduction, Request
from horovod.common._reduce_ops import Sum
from horovod.common.process_sets import ProcessSet
from horovod.torch import _streams
from horovod.torch._calls import calls
from horovod.torch.compression import Compression, Compressor


class ReduceConfig(NamedTuple):
    """What the user asked `DistributedOptimizer` to do with gradients."""

    reduction: Reduction
    compression: type[Compressor]
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def op(self) -> int:
        return self.reduction[0]

    def exact_sum(self) -> "ReduceConfig":
        return self._replace(reduction=(Sum, 1.0, 1.0), compression=Compression.none)

    def start(self, tensor: torch.Tensor, name: str) -> Callable[[], None]:
        """Start reducing `tensor` in place, and return the function that waits for it."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        compression, reduction = calls.compressing(self.compression, [tensor], self.reduction)
        compressed, context = compression.compress(tensor)
        staged = calls.contiguous(compressed)
        started = calls.start_allreduce([staged], Request(name, self.process_set), reduction)

        def finish() -> None:
            result = compression.decompress(_streams.record_use(started.wait()[0]), context)
            if result is not tensor:
                tensor.copy_(result)

        return finish
