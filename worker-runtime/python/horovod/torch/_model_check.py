"""Checks that the ranks train the same model from the same weights."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from horovod.common import _weights
from horovod.common._objects import allgather_among_present
from horovod.common.exceptions import _MismatchError
from horovod.common.process_sets import ProcessSet

_BROADCAST = "Call hvd.broadcast_parameters(model.state_dict(), root_rank=0) before training."


class TensorMeta(NamedTuple):
    """What must be equal for two ranks' parameters to be reduced together."""

    shape: list[int]
    dtype: str
    on_cpu: bool

    @classmethod
    def of(cls, parameter: torch.Tensor) -> "TensorMeta":
        return cls(list(parameter.shape), str(parameter.dtype), parameter.is_cpu)


def _difference(mine: TensorMeta | None, theirs: TensorMeta | None) -> tuple[str, object, object] | None:
    if mine == theirs:
        return None
    if mine is None:
        return "parameters", "missing or frozen", "trained"
    if theirs is None:
        return "parameters", "trained", "missing or frozen"
    if mine.shape != theirs.shape:
        return "tensor shapes", mine.shape, theirs.shape
    if mine.on_cpu != theirs.on_cpu:
        return "CPU/GPU device selection", *(("CPU", "GPU") if mine.on_cpu else ("GPU", "CPU"))
    return "data types", mine.dtype, theirs.dtype


def require_same_meta(name: str, by_rank: Mapping[int, TensorMeta | None]) -> None:
    first_rank, first = next(iter(by_rank.items()))
    for rank, meta in by_rank.items():
        if difference := _difference(first, meta):
            what, mine, theirs = difference
            raise _MismatchError(
                f'allreduce "{name}": Mismatched {what}: {mine} on rank {first_rank}, '
                f"{theirs} on rank {rank}. Build the same model and optimizers on every rank."
            )


def require_same_model(parameters: Mapping[str, torch.Tensor], process_set: ProcessSet) -> None:
    """Raise on every rank if the ranks' parameters differ in form or value. This is a collective."""
    metas = {
        name: TensorMeta.of(each) for name, each in reversed([*parameters.items()]) if each.requires_grad
    }
    fingerprints = {
        name: _weights.fingerprint(_weights.sample(each.detach().flatten()).tolist())
        for name, each in parameters.items()
        if each.layout is torch.strided
    }
    models = allgather_among_present((metas, fingerprints), "DistributedOptimizer.model", process_set)
    for name in {name: None for theirs, _ in models.values() for name in theirs}:
        require_same_meta(name, {rank: theirs.get(name) for rank, (theirs, _) in models.items()})
    _weights.require_same_on({rank: theirs for rank, (_, theirs) in models.items()}, _BROADCAST)
