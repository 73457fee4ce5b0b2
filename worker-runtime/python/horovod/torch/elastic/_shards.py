"""DTensors, as FSDP2 makes them: which block of one a rank holds, and where a stored tensor belongs."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from horovod.common._basics import size
from horovod.common._serialization import Region
from horovod.torch._objects import is_dtensor


@dataclass(frozen=True)
class Sharding:
    """How a DTensor is spread over the ranks."""

    # The class of DTensors, which lies elsewhere in each release of PyTorch.
    kind: Any
    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Sharding":
        return cls(type(tensor), tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))

    def _cuts(self) -> list[tuple[int, int]]:
        """Pairs of a dimension of the mesh and that of the tensor which it cuts, in the order of the cuts."""
        if self.mesh.size() != size():
            raise ValueError(f"a DTensor's mesh has {self.mesh.size()} ranks, and must have all {size()}")
        plain: list[tuple[int, int]] = []
        strided: list[tuple[int, int]] = []
        for axis, placement in reversed([*enumerate(self.placements)]):
            if type(placement).__name__ == "Shard":
                plain.insert(0, (axis, placement.dim))
            elif hasattr(placement, "split_factor") and placement.split_factor == math.prod(
                self.mesh.size(other) for other, dimension in plain + strided if dimension == placement.dim
            ):
                # FSDP2 cuts what tensor parallelism has left, though its dimension of the mesh comes first.
                strided.append((axis, placement.dim))
            elif not placement.is_replicate():
                raise ValueError(f"a DTensor with the placement {placement} has no block for each rank")
        return plain + strided

    def region(self) -> Region:
        """The block that this rank holds. As with `torch.chunk`, the last ones may be short or empty."""
        start, shape = [0] * len(self.shape), [*self.shape]
        for axis, dimension in self._cuts():
            chunk = -(-shape[dimension] // self.mesh.size(axis))
            skipped = min(self.mesh.get_coordinate()[axis] * chunk, shape[dimension])
            start[dimension] += skipped
            shape[dimension] = min(chunk, shape[dimension] - skipped)
        return Region(start, shape)

    def is_first_replica(self) -> bool:
        """Of the ranks that hold the same block, as under HSDP, only the first writes it."""
        places = zip(self.placements, self.mesh.get_coordinate(), strict=True)
        return all(index == 0 for placement, index in places if placement.is_replicate())

    def for_shape(self, shape: Sequence[int]) -> "Sharding":
        """For a tensor that goes with this one, such as an optimizer's sums over its rows."""
        from torch.distributed.tensor import Replicate

        def fit(placement: Any) -> Any:
            dimension = getattr(placement, "dim", len(shape))
            is_alike = dimension < len(shape) and shape[dimension] == self.shape[dimension]
            return placement if is_alike else Replicate()

        return Sharding(self.kind, self.mesh, tuple(map(fit, self.placements)), tuple(shape))

    def wrap(self, local: torch.Tensor) -> Any:
        """The DTensor of which this rank holds `local`. It calls no collective."""
        stride = torch.empty(self.shape, device="meta").stride()
        return self.kind.from_local(
            local, self.mesh, self.placements, run_check=False, shape=torch.Size(self.shape), stride=stride
        )


def any_dtensor_can_exist() -> bool:
    """Spares most scripts a search of their state."""
    return "torch.distributed.tensor" in sys.modules or "torch.distributed._tensor" in sys.modules


def shardings_in(value: Any, path: str) -> Iterator[tuple[str, Sharding]]:
    """Those of the DTensors within `value`, by the names that a checkpoint gives them."""
    if is_dtensor(value):
        yield path, Sharding.of(value)
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(each, int | float | str):
                yield from shardings_in(each, f"{path}.{key}")


class Targets:
    """How a state wants the tensors of a checkpoint sharded, however they were when saved."""

    def __init__(self, live: Mapping[str, Sharding], optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        self._live = live
        # An optimizer has no state before its first step, so its parameters stand in for that.
        self._parameters = {
            f"{name}.state.{index}": Sharding.of(parameter)
            for name, optimizer in optimizers.items()
            for index, parameter in enumerate(
                each for group in optimizer.param_groups for each in group["params"]
            )
            if is_dtensor(parameter)
        }

    def _counterpart(self, name: str) -> Sharding | None:
        return self._live.get(name) or self._parameters.get(name.rpartition(".")[0])

    def known(self, name: str, shape: Sequence[int]) -> Sharding | None:
        """What is known before reading. `shape` may have a further dimension, for the parts of an element."""
        found = self._counterpart(name)
        is_alike = found is not None and found.shape == tuple(shape[: len(found.shape)])
        return found.for_shape(shape) if found is not None and is_alike and shape else None

    def likely(self, name: str, shape: Sequence[int]) -> Sharding | None:
        """For another tensor that was a DTensor when it was saved."""
        everyone = [*self._live.values(), *self._parameters.values()]
        alike = (each for each in everyone if each.shape == tuple(shape))
        found = self._counterpart(name) or next(alike, None)
        if found is not None:
            return found.for_shape(shape)
        # No dimension of a shape () is cut.
        return everyone[0].for_shape(()).for_shape(shape) if everyone else None
