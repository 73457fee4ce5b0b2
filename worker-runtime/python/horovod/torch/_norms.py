"""Norms of gradients, which show whether the script has edited them."""

import math
from collections.abc import Sequence

import torch


def norms(values: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    dense = [each.coalesce().values() if each.is_sparse else each for each in values]
    return torch._foreach_norm(dense) if dense else []


def as_numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """The scalars' values, read with one wait for the GPU and not one for each."""
    if not scalars:
        return []
    numbers: list[float] = torch.stack([each.to(scalars[0].device) for each in scalars]).tolist()
    return numbers


def tolerance(dtype: torch.dtype) -> float:
    """How far two norms may differ through rounding alone."""
    return math.sqrt(torch.finfo(dtype).eps)
