"""Sharing models, optimizers and other objects between ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from horovod.common._basics import rank
from horovod.common._objects import allgather_object, broadcast_object
from horovod.common._weights import check_same_names
from horovod.common.exceptions import _MismatchError
from horovod.torch._calls import TORCH_DATA_TYPES
from horovod.torch._objects import (
    Placeholder,
    broadcast_tensors,
    broadcast_with_tensors,
    is_plain_tensor,
    own_gpu,
)
from horovod.torch._optimizer_state import update_group

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrite parameters with those of `root_rank`.

    Args:
        params: `model.state_dict()`, `model.named_parameters()` or a list of tensors.
        root_rank: The global rank whose values all take.

    Raises:
        ValueError: A value is not a dense tensor.
        HorovodInternalError: The ranks' names, shapes or types differ, or a rank is lost.
    """
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a list of tensors, not {type(params).__name__}.")
    items = params.items() if isinstance(params, Mapping) else params
    named = [
        item if isinstance(item, tuple) else (f"noname.{index}", item) for index, item in enumerate(items)
    ]
    for name, value in named:
        if not is_plain_tensor(value):
            kind = (
                "tensor without dense elements" if isinstance(value, torch.Tensor) else type(value).__name__
            )
            raise ValueError(
                f'"{name}" is a {kind}, not a tensor that can be overwritten. Send it with broadcast_object.'
            )
    # A type that the engine does not know travels as bytes, so it is compared here, as part of the name.
    labels = [
        str(name) if value.dtype in TORCH_DATA_TYPES else f"{name} ({value.dtype})" for name, value in named
    ]
    check_same_names(labels, root_rank)
    broadcast_tensors(named, root_rank)


def _allocate_state(placeholder: Placeholder, parameter: torch.Tensor) -> torch.Tensor:
    if placeholder.shape != parameter.shape:
        return placeholder.allocate(parameter.device)
    # Fused optimizers need the state's strides to be the parameter's.
    return torch.empty_like(parameter, dtype=placeholder.dtype, device="cpu" if placeholder.on_cpu else None)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Give `optimizer` the state and the options that it has on `root_rank`.

    Args:
        optimizer: This rank's optimizer, wrapped or not.
        root_rank: The global rank whose values all take.
        model: Accepted for Horovod's sake. It changes nothing.

    Raises:
        HorovodInternalError: The ranks' parameter groups differ, or a rank is lost.
    """
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    sizes = allgather_object([len(group["params"]) for group in groups], "optimizer_state.groups")
    for other, theirs in enumerate(sizes):
        if theirs != sizes[0]:
            raise _MismatchError(
                f"broadcast_optimizer_state: the parameter groups have sizes {sizes[0]} on rank 0, "
                f"{theirs} on rank {other}. Build the same optimizer on every rank."
            )

    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    layouts = [
        {key: Placeholder.of(value) if is_plain_tensor(value) else value for key, value in state.items()}
        for state in states
    ]
    options, layouts = broadcast_with_tensors(
        (options, layouts), root_rank, "optimizer_outline", own_gpu(parameters)
    )
    if rank() != root_rank:
        for group, values in zip(groups, options, strict=True):
            update_group(group, values)
        states = [
            {
                key: _allocate_state(value, parameter) if isinstance(value, Placeholder) else value
                for key, value in state.items()
            }
            for parameter, state in zip(parameters, layouts, strict=True)
        ]
        optimizer.state.clear()
        optimizer.state.update(pair for pair in zip(parameters, states, strict=True) if pair[1])
    entries = (
        (f"optimizer_state.{index}.{key}", value)
        for index, state in enumerate(states)
        for key, value in state.items()
    )
    broadcast_tensors(((name, value) for name, value in entries if is_plain_tensor(value)), root_rank)
