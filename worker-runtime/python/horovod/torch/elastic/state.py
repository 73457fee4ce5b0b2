"""`TorchState`, and how it saves, restores and syncs each kind of value."""

import copy
from typing import Any, Protocol, runtime_checkable

import torch
from horovod.common._basics import rank
from horovod.common.elastic import ObjectState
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


def _snapshot(value: Any, old: Any = None) -> Any:
    """A deep copy that reuses the tensors of the `old` one, so that a commit allocates nothing."""
    if isinstance(value, torch.Tensor) and not value.is_sparse:
        fits = isinstance(old, torch.Tensor) and (old.shape, old.dtype, old.device) == (
            value.shape,
            value.dtype,
            value.device,
        )
        return old.copy_(value.detach()) if fits else value.detach().clone()
    if isinstance(value, dict):
        # A module's state has its version in an attribute, which `copy` keeps.
        result, known = copy.copy(value), old if isinstance(old, dict) else {}
        result.update({key: _snapshot(item, known.get(key)) for key, item in value.items()})
        return result
    return copy.deepcopy(value)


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

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with a `state_dict`, such as a scheduler or a scaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self.save()

    def save(self) -> None:
        self._saved = _snapshot(self.value.state_dict(), self._saved)

    def restore(self) -> None:
        # The value may keep what it is given.
        self.value.load_state_dict(_snapshot(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._saved)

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
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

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
