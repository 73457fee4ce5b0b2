"""How a `TorchState` saves, restores and syncs each kind of value."""

from typing import Any

import torch
from horovod.common._basics import rank
from horovod.torch._objects import broadcast_with_tensors, is_dtensor, is_plain_tensor, own_gpu
from horovod.torch._optimizer_state import keeping_containers
from horovod.torch.elastic import _snapshot
from horovod.torch.elastic._module_watch import ModuleWatch
from horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters
from torch.utils._pytree import tree_flatten


class StateHandler:
    """Saves, restores and syncs one value of a `TorchState`, in place.

    Args:
        value: The value.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keep a copy of the value in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """A collective. Take over the value of rank 0."""
        raise NotImplementedError

    def export_commit(self) -> Any:
        """For checkpoints. See `State.export_commit`."""
        raise NotImplementedError

    def import_commit(self, exported: Any) -> None:
        """Take over the value in a checkpoint.

        Args:
            exported: What `export_commit` once returned.
        """
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Handle another value from now on, and save it.

        Args:
            value: What the script has assigned to the state's attribute.
        """
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For anything with a `state_dict`, such as a scheduler or a scaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Any = None
        self._main: Any = None
        # Takes the commits that come while a checkpoint reads the main buffers.
        self._spare: Any = None
        self._exported: Any = None
        self.save()

    def save(self) -> None:
        if self._exported is not None and self._exported is self._main:
            # A GPU that has room for one copy may have none for a second.
            self._saved = self._spare = _snapshot.take(self._state_dict(), self._spare, off_gpu=True)
        else:
            self._saved = self._main = _snapshot.take(self._state_dict(), self._main)

    def _state_dict(self) -> Any:
        return self.value.state_dict()

    def export_commit(self) -> Any:
        self._exported = self._saved
        return self._saved

    def _end_export(self) -> None:
        self._exported = None

    def import_commit(self, exported: Any) -> None:
        self._saved = self._main = exported
        self.restore()

    def restore(self) -> None:
        self.value.load_state_dict(_snapshot.clone(self._saved))

    def sync(self) -> None:
        state = self.value.state_dict()
        gpu = own_gpu(each for each in tree_flatten(state)[0] if isinstance(each, torch.Tensor))
        self.value.load_state_dict(broadcast_with_tensors(state, 0, "elastic.state_dict", gpu))


def _has_stock_state_dict(module: torch.nn.Module) -> bool:
    """Whether its `state_dict` has its parameters and buffers, and nothing else."""
    methods = "state_dict", "_save_to_state_dict", "get_extra_state"
    return not (module._state_dict_hooks or module._state_dict_pre_hooks) and all(
        getattr(getattr(module, name), "__func__", None) is getattr(torch.nn.Module, name) for name in methods
    )


class ModelStateHandler(_StateDictHandler):
    """Handles a model.

    Args:
        value: The module.
    """

    # While its watch sees no change, this state has the model's live tensors.
    _known: tuple[torch.nn.Module, ModuleWatch, dict[str, Any]] | None = None

    def _state_dict(self) -> Any:
        if self._known is not None and self._known[0] is self.value and self._known[1].is_unchanged():
            return self._known[2]
        modules, self._known = (
            [*self.value.modules()] if isinstance(self.value, torch.nn.Module) else [],
            None,
        )
        if not modules or not all(map(_has_stock_state_dict, modules)):
            return self.value.state_dict()
        self._known = self.value, ModuleWatch(modules), self.value.state_dict(keep_vars=True)
        return self._known[2]

    def restore(self) -> None:
        self.value.load_state_dict(_snapshot.view(self._saved))

    def sync(self) -> None:
        state = self.value.state_dict()
        others = {name: value for name, value in state.items() if not is_plain_tensor(value)}
        broadcast_parameters(
            {name: value for name, value in state.items() if name not in others}, root_rank=0
        )
        # Such as a sparse buffer, a DTensor, or what `get_extra_state` returns.
        others = broadcast_with_tensors(others, 0, "elastic.extra_state", own_gpu(self.value.parameters()))
        if others and rank() != 0:
            state.update(others)
            self.value.load_state_dict(state)


class OptimizerStateHandler(_StateDictHandler):
    """Handles an optimizer.

    Args:
        value: The optimizer.
    """

    def restore(self) -> None:
        with keeping_containers(self.value):
            super().restore()
        # The failed step's gradients are half reduced.
        self.value.zero_grad()

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(_StateDictHandler):
    """Handles a sampler.

    Args:
        value: The `ElasticSampler`.
    """


class _ParameterHandler(_StateDictHandler):
    """For one that belongs to no module, such as a learnt temperature. An optimizer holds on to it."""

    def _state_dict(self) -> Any:
        return self.value.detach()

    def restore(self) -> None:
        self.value.detach().copy_(_snapshot.view(self._saved))

    def sync(self) -> None:
        if not is_dtensor(self.value):
            broadcast_parameters([self.value], root_rank=0)
