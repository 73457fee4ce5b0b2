"""With `op=Adasum` each rank takes its own step, and the steps are combined."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from horovod.common._basics import engine
from horovod.common._calls import Request
from horovod.common._collectives import run_compressed
from horovod.torch._calls import calls
from horovod.torch._lossy import LossyCompressor
from horovod.torch._model_check import require_same_model
from horovod.torch._wrapping import Wrapping


@contextmanager
def combined_step(wrapping: Wrapping) -> Iterator[None]:
    config, named = wrapping.config, {each.name: each.parameter for each in wrapping.gradients.values()}
    # The ranks vote on comparing their models, since one that sat in `join` may be alone in needing it.
    is_new = wrapping.compared_in is not engine()
    if engine().allreduce_max(
        "DistributedOptimizer.is_new", [is_new], config.process_set.process_set_id or 0
    ) != [0]:
        require_same_model(named, config.process_set)
        wrapping.compared_in = engine()
    parameters = [each.detach() for each in named.values() if each.requires_grad]
    before = [parameter.clone() for parameter in parameters]
    yield
    changes = [parameter - old for parameter, old in zip(parameters, before, strict=True)]
    assert not isinstance(config.compression, LossyCompressor)
    combined = run_compressed(
        config.compression,
        lambda tensors, request, spec: calls.allreduce_(tensors, request, spec).run(),
        changes,
        Request("DistributedOptimizer.steps", config.process_set),
        config.spec,
    )
    for parameter, old, change in zip(parameters, before, combined, strict=True):
        torch.add(old, change, out=parameter)
