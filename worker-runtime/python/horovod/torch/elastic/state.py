"""`TorchState`, and how it saves, restores and syncs each kind of value."""

from typing import Any, Protocol, runtime_checkable

import torch
from horovod.common._basics import rank
from horovod.common._commits import last_commit
from horovod.common.elastic import ObjectState, _unexported_save
from horovod.torch.elastic import _snapshot
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_object, broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class StateHandler:
    """Saves, restores and syncs one value of a `TorchState`, in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def export_commit(self) -> Any:
        """For checkpoints. See `State.export_commit`."""
        raise NotImplementedError

    def import_commit(self, exported: Any) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with a `state_dict`, such as a scheduler or a scaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self._spare: Any = None
        self._is_exported = False
        self.save()

    def save(self) -> None:
        if self._is_exported:
            # A checkpoint is reading these buffers. It has done with those of the one before.
            self._saved, self._spare, self._is_exported = self._spare, self._saved, False
        self._saved = _snapshot.take(self.value.state_dict(), self._saved)

    def export_commit(self) -> Any:
        self._is_exported = True
        return self._saved

    def import_commit(self, exported: Any) -> None:
        self._saved = exported
        self.restore()

    def restore(self) -> None:
        self.value.load_state_dict(_snapshot.clone(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(_snapshot.view(self._saved))

    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class OptimizerStateHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        # The failed step's gradients are half reduced.
        self.value.zero_grad()

    def sync(self) -> None:
        without_gradient = [
            each for group in self.value.param_groups for each in group["params"] if each.grad is None
        ]
        broadcast_optimizer_state(self.value, root_rank=0)
        for parameter in without_gradient:
            parameter.grad = None


class SamplerStateHandler(_StateDictHandler):
    pass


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
    global _registry
    _registry = registry


def _handler_for(value: object) -> StateHandler | None:
    candidates: _Registry = [*_registry, (_HasStateDict, _StateDictHandler)]
    return next((handler(value) for kind, handler in candidates if isinstance(value, kind)), None)


class TorchState(ObjectState):
    """The state of PyTorch training. Each keyword becomes an attribute.

    Modules, optimizers, samplers and whatever else has a `state_dict` are restored in place.
    """

    _codec = _snapshot.TorchCodec(to_devices=True)
    _stream: "torch.cuda.Stream | None" = None

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value))}
        vars(self).update({name: values.pop(name) for name in handlers}, _handlers=handlers)
        super().__init__(broadcast_object, rank, **values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._handlers:
            with last_commit.lock:
                self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        with last_commit.replaced():
            for handler in self._handlers.values():
                handler.save()
            super().save()
            self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def export_commit(self) -> dict[str, Any]:
        if self._stream is not None:
            # The commit's copies may still be queued.
            self._stream.synchronize()
        return {
            name: handler.export_commit() for name, handler in self._handlers.items()
        } | super().export_commit()

    def import_commit(self, values: dict[str, Any]) -> None:
        for name, handler in self._handlers.items():
            if name in values:
                handler.import_commit(values[name])
        super().import_commit(values)

    def _obstacle_to_export(self) -> str | None:
        obstacles = (_unexported_save(handler) for handler in self._handlers.values())
        return next(filter(None, obstacles), None) or super()._obstacle_to_export()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
