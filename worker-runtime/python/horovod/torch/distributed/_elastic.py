"""Takes the groups, and the DDP models on them, from one membership to the next, and counts their steps."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from horovod.common import _basics
from horovod.torch._dynamo import dynamo_disable
from horovod.torch.distributed._group import Group
from horovod.torch.optimizer import _Distributed
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

# Each model's parameters, and whether each was trained when DDP was given the model.
_models: weakref.WeakKeyDictionary[DistributedDataParallel, dict[torch.Tensor, bool]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_training() -> None:
    """A model is found as it is wrapped, because the state may hold only the module inside it."""
    torch.nn.modules.module.register_module_module_registration_hook(_note_model)
    register_optimizer_step_post_hook(dynamo_disable(_count_step))
    _basics.membership_listeners.append(_follow_membership)


def _note_model(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _models[parent] = {each: each.requires_grad for each in module.parameters()}


def _count_step(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    if not isinstance(optimizer, _Distributed):
        _basics.runtime.count_update(optimizer)


def _follow_membership() -> None:
    for group in [*distributed_c10d._world.pg_map]:
        if isinstance(group, Group):
            group.follow_membership()
    for model, trained in [*_models.items()]:
        if isinstance(model.process_group, Group) and hasattr(model, "reducer"):
            with _training_only(trained):
                _renew_reducer(model)


@contextmanager
def _training_only(trained: dict[torch.Tensor, bool]) -> Iterator[None]:
    """A worker that joins has not yet frozen the layers that the others have frozen since."""
    present = {each: each.requires_grad for each in trained}
    for parameter, is_trained in trained.items():
        parameter.requires_grad_(is_trained)
    try:
        yield
    finally:
        for parameter, is_trained in present.items():
            parameter.requires_grad_(is_trained)


def _renew_reducer(model: Any) -> None:
    """Put the model back to where it was before its first step.

    DDP's own reset keeps the buckets, which it has rebuilt in another order than a new worker's.
    """
    model._remove_autograd_hooks()
    # The old buckets are freed before the new ones are allocated.
    model.reducer = model.logger = None
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets, model.require_forward_param_sync = False, True
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    if model.mixed_precision is not None:
        model.reducer._set_mixed_precision_param_dtype(model.mixed_precision.param_dtype)
    if model._lazy_init_ran and any(hasattr(each, "_in_backward_optimizers") for each in parameters):
        model.reducer._set_optimizer_in_backward()
    if getattr(model, "require_manual_backward_finalization", False):
        model.require_manual_backward_finalization = True
