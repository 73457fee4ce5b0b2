"""`TorchState`, and which handler each of its values gets."""

import json
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import torch
from horovod.common import _in_place, _loaders
from horovod.common._basics import rank
from horovod.common._generators import Generator, TorchGpus
from horovod.common._per_rank import PerRank
from horovod.common._state import ObjectState, missing_export
from horovod.torch._objects import broadcast_with_tensors, own_gpu
from horovod.torch.elastic import _download, _snapshot
from horovod.torch.elastic._codec import TorchCodec
from horovod.torch.elastic._handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    _ParameterHandler,
    _StateDictHandler,
)
from horovod.torch.elastic._replicas import CommittedTorchReplicas, TorchReplicas
from horovod.torch.elastic._shards import Sharding, Targets, any_dtensor_can_exist, shardings_in
from horovod.torch.elastic._structure import STRUCTURE, Structure, StructureHandler
from horovod.torch.elastic.sampler import ElasticSampler

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


@runtime_checkable
class _HasStateDict(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


_Registry = list[tuple[type, type[StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler. The first that matches a value is used."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    """Choose the handlers of the states that are made from now on.

    Args:
        registry: Pairs of a type and its handler. The first that matches a value is used.
    """
    global _registry
    _registry = registry


def _handler_kind(value: object) -> type[StateHandler] | None:
    candidates: _Registry = [
        *_registry,
        (torch.nn.Parameter, _ParameterHandler),
        (_HasStateDict, _StateDictHandler),
    ]
    return next((handler for kind, handler in candidates if isinstance(value, kind)), None)


def _is_left_to_each_rank(value: object) -> bool:
    """A loader is, unless the script has a handler for it."""
    kinds = tuple(kind for kind, _ in _registry)
    members = _in_place.members(value).values()
    return any(_loaders.is_loader(each) and not isinstance(each, kinds) for each in members)


def _handler_for(value: object) -> StateHandler | None:
    if _is_left_to_each_rank(value):
        return None
    if (kind := _handler_kind(value)) is not None:
        return kind(value)
    if not isinstance(value, list | tuple | dict) or not value:
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    if not all(_handler_kind(each) for _, each in items):
        return None
    return _ContainerHandler(value)


class _ContainerHandler(StateHandler):
    """For a list, tuple or dict of values that have handlers, such as one optimizer for each layer."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._members: dict[Any, StateHandler] = {}
        self.save()

    def members(self) -> dict[Any, StateHandler]:
        """As the container is now. A handler that is new has saved its value."""
        known, members = {id(each.value): each for each in self._members.values()}, {}
        for key, value in self.value.items() if isinstance(self.value, dict) else enumerate(self.value):
            if (handler := known.get(id(value)) or _handler_for(value)) is None:
                raise TypeError(f"A {type(value).__name__} has no state_dict, unlike the values beside it.")
            members[key] = handler
        return members

    def save(self) -> None:
        self._members = self.members()
        for member in self._members.values():
            member.save()

    def prepare_restore(self) -> None:
        """Go back to the members of the commit."""
        saved = {key: member.value for key, member in self._members.items()}
        if isinstance(self.value, list):
            self.value[:] = saved.values()
        elif isinstance(self.value, dict):
            self.value.clear()
            self.value.update(saved)

    def restore(self) -> None:
        for member in self._members.values():
            member.restore()

    def sync(self) -> None:
        for member in self.members().values():
            member.sync()

    def export_commit(self) -> Any:
        return {key: member.export_commit() for key, member in self._members.items()}

    def import_commit(self, exported: Any) -> None:
        if len(exported) != len(self._members):
            raise ValueError(
                f"The checkpoint has {len(exported)} values where the state has {len(self._members)}."
            )
        for key, member in self._members.items():
            # A checkpoint may hold the whole object, if the container was once an ordinary value.
            stored = exported[key]
            member.import_commit(stored.state_dict() if isinstance(stored, _HasStateDict) else stored)


def _leaves(handlers: dict[Any, StateHandler], prefix: str = "") -> Iterator[tuple[str, StateHandler]]:
    for key, handler in handlers.items():
        if isinstance(handler, _ContainerHandler):
            yield from _leaves(handler.members(), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", handler


class TorchState(ObjectState):
    """The state of PyTorch training.

    Modules, optimizers, parameters, samplers, generators and whatever else has a `state_dict` are
    restored in place, also in a list or dict of such values. Other values are deep-copied. Each rank
    keeps its own `PerRank` values, loaders that have a `state_dict`, and global random generators.

    Args:
        model: The module that is trained.
        optimizer: Its optimizer.
        **kwargs: Further values. Each becomes an attribute.
    """

    _codec = TorchCodec(to_devices=True)
    _copied: "torch.cuda.Event | None" = None

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value))}
        vars(self).update({name: values.pop(name) for name in handlers}, _handlers=handlers)
        # A handler of the script's own decides alone what becomes of its value.
        self._structure = structure = StructureHandler(
            Structure(
                lambda: {
                    name: each.value
                    for name, each in _leaves(handlers)
                    if isinstance(each, _StateDictHandler)
                }
            )
        )
        super().__init__(
            lambda values: broadcast_with_tensors(values, 0, "elastic.values", structure.value.parts().gpu()),
            rank,
            **values,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._handlers and not isinstance(value, PerRank):
            # The other values are still those of the last commit.
            self._commit_record.tear(lambda: self._replace_value(name, value))
        super().__setattr__(name, value)

    def _replace_value(self, name: str, value: Any) -> None:
        self._handlers[name].set_value(value)
        self._structure.save()

    def _share_local_work(self) -> None:
        """Gradients that only one rank holds would be lost with that rank."""
        for optimizer in self._structure.value.wrapped().values():
            if optimizer._reducer is not None:
                optimizer._reducer.send_deferred()

    def _gpu(self) -> torch.device:
        """That of the first model, since a script need not make its GPU the current one."""
        modules = (each.value for each in self._handlers.values() if isinstance(each.value, torch.nn.Module))
        first = (next(each.parameters(), None) for each in modules)
        return own_gpu(each for each in first if each is not None and each.is_cuda)

    def _generators(self) -> dict[str, Generator]:
        if not torch.cuda.is_initialized():
            return super()._generators()
        return super()._generators() | {"cuda": TorchGpus(self._gpu().index)}

    def _expect_training(self) -> None:
        for _, handler in _leaves(self._handlers):
            if isinstance(handler.value, ElasticSampler):
                handler.value._expect_new_iterator()

    def _replicas(self, committed: bool) -> TorchReplicas:
        if committed:
            return CommittedTorchReplicas(self._structure, _leaves(self._handlers))
        return TorchReplicas(self._structure)

    def _take_snapshot(self) -> None:
        for handler in (*self._handlers.values(), self._structure):
            handler.save()
        if torch.cuda.is_initialized():
            _download.staging_buffer()
            self._copied = torch.cuda.current_stream().record_event()
        super()._take_snapshot()

    def export_commit(self) -> dict[str, Any]:
        if self._copied is not None:
            # Only for the commit's copies. A collective that hangs may come after them on that stream.
            self._copied.synchronize()
        handlers = self._handlers | {STRUCTURE: self._structure}
        return {name: handler.export_commit() for name, handler in handlers.items()} | super().export_commit()

    def import_commit(self, values: dict[str, Any]) -> None:
        fits = STRUCTURE in values and self._structure.prepare_import(values[STRUCTURE])
        for name, handler in self._handlers.items():
            if name in values:
                handler.import_commit(values[name])
        if fits:
            self._structure.import_commit(values[STRUCTURE])
        self._structure.save()
        super().import_commit(values)

    def _shardings(self) -> dict[str, Sharding]:
        values = {
            name: each._state_dict()
            for name, each in _leaves(self._handlers)
            if isinstance(each, _StateDictHandler)
        }
        values |= self._values() | {STRUCTURE: {"loose": self._structure.value.parts().loose}}
        return dict(pair for name, value in values.items() for pair in shardings_in(value, name))

    def _is_sharded(self) -> bool:
        return any_dtensor_can_exist() and bool(self._shardings())

    def _import_codec(self) -> TorchCodec | None:
        if not self._is_sharded():
            return None
        return TorchCodec(
            to_devices=True, targets=Targets(self._shardings(), self._structure.value.parts().optimizers)
        )

    def _end_export(self) -> None:
        for handler in (*(each for _, each in _leaves(self._handlers)), self._structure):
            if isinstance(handler, _StateDictHandler):
                handler._end_export()

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """A buffer may be a mask or a bound, so it may hold an inf."""
        parameters = json.loads(exported[STRUCTURE]["layout"])["parameters"]
        for name in self._handlers:
            yield from _snapshot.non_finite(exported[name], name, lambda path: path not in parameters)
        yield from _snapshot.non_finite(exported[STRUCTURE]["loose"], "optimizer", lambda path: False)

    def _export_obstacle(self) -> str | None:
        obstacles = (missing_export(handler) for _, handler in _leaves(self._handlers))
        return next(filter(None, obstacles), None) or super()._export_obstacle()

    def restore(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, _ContainerHandler):
                handler.prepare_restore()
        self._structure.prepare_restore()
        for handler in (*self._handlers.values(), self._structure):
            handler.restore()
        super().restore()

    def sync(self) -> None:
        self._structure.prepare_sync({name: type(each).__name__ for name, each in _leaves(self._handlers)})
        for handler in (*self._handlers.values(), self._structure):
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for _, handler in _leaves(self._handlers):
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
