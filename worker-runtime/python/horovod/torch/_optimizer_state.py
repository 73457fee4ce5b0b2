"""Loads an optimizer's state into the objects that it has, since the script may hold on to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def update_group(group: dict[str, Any], options: dict[str, Any]) -> None:
    """An option that is a tensor, such as the rate of a captured step, stays the same tensor."""
    for key, value in options.items():
        old = group.get(key)
        if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and old.shape == value.shape:
            old.detach().copy_(value)
        else:
            group[key] = value


@contextmanager
def keeping_containers(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Move what `load_state_dict` loads into the groups and the dict of state that it has replaced."""
    groups, state = optimizer.param_groups, optimizer.state
    yield
    if optimizer.param_groups is not groups and len(optimizer.param_groups) == len(groups):
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            for key in group.keys() - loaded.keys():
                del group[key]
            update_group(group, loaded)
        _rebind(optimizer, "param_groups", groups)
    if optimizer.state is not state:
        state.clear()
        state.update(optimizer.state)
        _rebind(optimizer, "state", state)


def _rebind(optimizer: torch.optim.Optimizer, name: str, container: object) -> None:
    """Put `container` back, also in an inner optimizer that shares it, as that of Lookahead does."""
    loaded = getattr(optimizer, name)
    for holder in (optimizer, *vars(optimizer).values()):
        if isinstance(holder, torch.optim.Optimizer) and vars(holder).get(name) is loaded:
            vars(holder)[name] = container
