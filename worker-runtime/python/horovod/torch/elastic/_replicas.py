"""Which parameters and settings of a `TorchState` are replicas, and their checksums."""

import functools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from horovod._roundel import DataType, ReplicaKind, TensorRef, checksum
from horovod.common._replicas import OptimizerPart, Replicas, Weight
from horovod.torch._objects import broadcast_with_tensors, is_plain_tensor
from horovod.torch._optimizer_state import update_group
from horovod.torch.elastic import _snapshot
from horovod.torch.elastic._handlers import StateHandler, _StateDictHandler
from horovod.torch.elastic._layout import Parts
from horovod.torch.elastic._structure import StructureHandler
from horovod.torch.optimizer import _AdasumDistributed, _Distributed

_WORD_BYTES = 8
# An odd number, so that a row's sum sees the top bit of every word flip.
_ROW_WORDS = 1023
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Group(NamedTuple):
    name: str
    optimizer: torch.optim.Optimizer
    position: int
    values: dict[str, Any]


def fold(data: torch.Tensor) -> torch.Tensor:
    """Shrinks bytes a thousandfold where they lie, into sums that any flipped bit changes."""
    whole = len(data) - len(data) % (_ROW_WORDS * _WORD_BYTES)
    if not whole:
        return data
    aligned = data.clone() if data.storage_offset() % _WORD_BYTES else data
    sums = aligned[:whole].view(torch.int64).view(-1, _ROW_WORDS).sum(1)
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def _elements(parameter: torch.Tensor) -> torch.Tensor | None:
    """None for a parameter that is lazy, sharded or offloaded. Autograd sees no write to the result."""
    if isinstance(parameter, torch.nn.UninitializedParameter):
        return None
    data = parameter.data
    is_whole = type(data) is torch.Tensor and is_plain_tensor(data) and data.untyped_storage().nbytes()
    return data if is_whole and data.numel() else None


def _keeps_ranks_alike(optimizer: torch.optim.Optimizer) -> bool:
    if not isinstance(optimizer, _Distributed):
        return False
    wrapping = optimizer._wrapping
    return wrapping.config.process_set.process_set_id == 0 and not wrapping.has_stepped_unreduced


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    """A switch such as `fused` is left out, since it may depend on the machine."""
    if isinstance(value, tuple | list):
        for index, each in enumerate(value):
            yield from _numbers(f"{name}[{index}]", each)
    elif isinstance(value, torch.Tensor):
        if value.numel() == 1:
            yield name, float(value.detach())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        yield name, float(value)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _put_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, theirs: dict[str, Any]) -> None:
    if not theirs:
        optimizer.state.pop(parameter, None)
        return
    own = optimizer.state.setdefault(parameter, {})
    for key in own.keys() - theirs.keys():
        del own[key]
    update_group(own, theirs)


class TorchReplicas(Replicas):
    def __init__(self, structure: StructureHandler) -> None:
        self._structure = structure

    @functools.cached_property
    def _parts(self) -> Parts:
        return self._structure.value.parts()

    @functools.cached_property
    def _kinds(self) -> dict[int, ReplicaKind | None]:
        """Those of the optimizers' parameters, by `id`. None is for one that is meant to differ."""
        kinds: dict[int, ReplicaKind | None] = {}
        for optimizer in sorted(self._parts.optimizers.values(), key=_keeps_ranks_alike, reverse=True):
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            if not (isinstance(optimizer, _Distributed) and _keeps_ranks_alike(optimizer)):
                kinds |= {id(each): None for each in parameters}
                continue
            for each in parameters:
                gradient = optimizer._wrapping.gradients.get(id(each))
                is_reduced = isinstance(optimizer, _AdasumDistributed) or (gradient and gradient.reduced_at)
                kinds[id(each)] = (
                    ReplicaKind.TRAINED if is_reduced and each.requires_grad else ReplicaKind.FROZEN
                )
        return kinds

    def _find_weights(self) -> dict[str, Weight]:
        # By their memory, since a bit that flips in tied weights must count once.
        found: dict[tuple[int, int], Weight] = {}
        for path, parameter in self._parts.parameters.items():
            kind = self._kinds.get(id(parameter), None if parameter.requires_grad else ReplicaKind.FROZEN)
            if kind is None or (data := _elements(parameter)) is None:
                continue
            if kind == ReplicaKind.TRAINED or data.numel() > 1:
                found.setdefault((data.data_ptr(), data.numel()), Weight(path, kind, data, data.copy_))
        return {weight.name: weight for weight in found.values()}

    def _trained_groups(self) -> Iterator[_Group]:
        """Under Adasum each rank takes a step of its own, with its own settings and state."""
        for name, optimizer in self._parts.optimizers.items():
            if not isinstance(optimizer, _AdasumDistributed):
                for index, group in enumerate(optimizer.param_groups):
                    if any(self._kinds[id(each)] == ReplicaKind.TRAINED for each in group["params"]):
                        yield _Group(f"{name}.param_groups[{index}]", optimizer, index, group)

    def _settings(self) -> Iterator[tuple[str, float]]:
        """Other keys of a group are the script's own notes."""
        for group in self._trained_groups():
            values = self._values_of(group)
            for key in sorted(values.keys() & {"lr", *getattr(group.optimizer, "defaults", ())}):
                yield from _numbers(f"{group.name}.{key}", values[key])

    def _values_of(self, group: _Group) -> dict[str, Any]:
        return group.values

    def _optimizer_parts(self) -> dict[str, OptimizerPart]:
        parts, partial = {}, functools.partial
        for name, optimizer, _, group in self._trained_groups():
            parts[name] = OptimizerPart(partial(_options, group), partial(update_group, group))
            for index, each in enumerate(group["params"]):
                if self._kinds[id(each)] is not None:
                    read = partial(optimizer.state.get, each, {})
                    parts[f"{name}.{index}"] = OptimizerPart(read, partial(_put_state, optimizer, each))
        return parts

    def _checksum(self, value: torch.Tensor) -> int:
        data = self._flat(value, value).view(torch.uint8)
        on_host = data if data.is_cpu else fold(data).cpu()
        return checksum(TensorRef(on_host, on_host.data_ptr(), DataType.Uint8, on_host.shape))

    def _broadcast(self, value: Any, root: int) -> Any:
        return broadcast_with_tensors(value, root, "elastic.replicas.value", self._parts.gpu())

    def _flat(self, value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        plain = value.to(like.device).resolve_conj().resolve_neg().contiguous()
        real = torch.view_as_real(plain) if plain.is_complex() else plain
        # A single element counts as contiguous with any stride, which a view as bytes refuses.
        return real.as_strided([real.numel()], [1])

    def _bits(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(_INTEGERS[flat.element_size()])

    def _epsilon(self, flat: torch.Tensor) -> float:
        return torch.finfo(flat.dtype).eps if flat.is_floating_point() and flat.element_size() > 1 else 0.0

    def advice(self) -> str:
        return (
            "A scheduler that follows a metric, such as ReduceLROnPlateau, needs the same value on every "
            "rank: write scheduler.step(hvd.allreduce(loss.detach()))."
        )


class CommittedTorchReplicas(TorchReplicas):
    """The same weights and settings as the last commit has them."""

    def __init__(self, structure: StructureHandler, handlers: Iterable[tuple[str, StateHandler]]) -> None:
        super().__init__(structure)
        self._tensors = _snapshot.view(structure._saved["loose"])
        # By the optimizer's `id`.
        self._groups: dict[int, list[dict[str, Any]]] = {}
        for name, handler in handlers:
            if not isinstance(handler, _StateDictHandler):
                continue
            value, saved = handler.value, handler._saved
            if isinstance(value, torch.nn.Module):
                self._tensors |= {f"{name}.{key}": each for key, each in _snapshot.view(saved).items()}
            elif isinstance(value, torch.nn.Parameter):
                self._tensors[name] = _snapshot.view(saved)
            elif isinstance(value, torch.optim.Optimizer):
                self._groups[id(value)] = saved.get("param_groups", [])

    def _find_weights(self) -> dict[str, Weight]:
        return {
            path: weight._replace(value=saved)
            for path, weight in super()._find_weights().items()
            if isinstance(saved := self._tensors.get(path), torch.Tensor) and _elements(saved) is not None
        }

    def _values_of(self, group: _Group) -> dict[str, Any]:
        saved = self._groups[id(group.optimizer)]
        return saved[group.position] if group.position < len(saved) else {}
