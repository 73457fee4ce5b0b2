"""Saves, restores and syncs what lies between the values of a `TorchState`.

That is their layout, the parameters that only an optimizer has, and gradients that no step has used yet.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from horovod.common._basics import rank
from horovod.common._objects import broadcast_object
from horovod.common._state_compatibility import require_compatible
from horovod.torch._gradient import Stage
from horovod.torch._objects import broadcast_with_tensors, is_plain_tensor
from horovod.torch.elastic._handlers import _StateDictHandler
from horovod.torch.elastic._layout import Parts
from horovod.torch.optimizer import _Distributed
from torch.utils._pytree import tree_flatten

# Its key in a checkpoint. No keyword can have this name.
STRUCTURE = "torch.structure"

_MEMBERS = "_parameters", "_buffers", "_modules", "_forward_pre_hooks"


class Structure:
    def __init__(self, values: Callable[[], Mapping[str, Any]]) -> None:
        self._values = values

    def parts(self) -> Parts:
        return Parts(self._values())

    def wrapped(self) -> dict[str, _Distributed]:
        return {name: each for name, each in self._values().items() if isinstance(each, _Distributed)}

    def state_dict(self, parts: Parts | None = None) -> dict[str, Any]:
        parts = parts or self.parts()
        return {
            "layout": json.dumps(parts.layout()),
            "loose": self._otherwise_unsaved(parts.loose),
            "steps": {name: _unfinished_step(optimizer) for name, optimizer in self.wrapped().items()},
        }

    def _otherwise_unsaved(self, loose: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not loose:
            return {}
        holders = (each for each in self._values().values() if not isinstance(each, torch.optim.Optimizer))
        states = [each.state_dict() for each in holders if hasattr(each, "state_dict")]
        saved = {each.data_ptr() for each in tree_flatten(states)[0] if is_plain_tensor(each)}
        return {path: each.detach() for path, each in loose.items() if each.data_ptr() not in saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after the layout has been taken, and the values have been loaded."""
        loose = self.parts().loose
        for path, value in state["loose"].items():
            loose[path].detach().copy_(value)
        optimizers = {name: each for name, each in self.wrapped().items() if name in state["steps"]}
        for name, optimizer in optimizers.items():
            _clear_gradients(optimizer, state["steps"][name]["keeps_tensors"])
        for name, optimizer in optimizers.items():
            _resume_step(optimizer, state["steps"][name])


def _unfinished_step(optimizer: _Distributed) -> dict[str, Any]:
    """A commit may come between the backward passes of one step."""
    optimizer._follow_groups()
    wrapping = optimizer._wrapping
    reduced, shares = {}, {}
    for index, gradient in enumerate(wrapping.gradients.values()):
        if (value := gradient.parameter.grad) is None:
            continue
        if gradient.stage is Stage.LOCAL:
            shares[index] = value.detach()
        elif gradient.is_edited() or (gradient.stage is Stage.REDUCED and wrapping.is_fresh(gradient)):
            reduced[index] = value.detach()
    keeps_tensors = optimizer._zero_grad_keeps_tensors
    held = [
        index for index, each in enumerate(wrapping.gradients.values()) if each.parameter.grad is not None
    ]
    return {
        "passes": wrapping.passes,
        "reduced": reduced,
        "shares": shares,
        "keeps_tensors": held if keeps_tensors else [],
    }


def _clear_gradients(optimizer: _Distributed, kept: list[int]) -> None:
    """A loop that zeroes its gradients in place also steps the parameters that a pass has not reached."""
    optimizer.zero_grad()
    gradients = [*optimizer._wrapping.gradients.values()]
    for gradient in gradients:
        gradient.clear()
    for index in kept:
        gradients[index].parameter.grad = torch.zeros_like(gradients[index].parameter)
    optimizer._zero_grad_keeps_tensors = bool(kept)
    optimizer._wrapping.begin_step()


def _resume_step(optimizer: _Distributed, step: dict[str, Any]) -> None:
    gradients = [*optimizer._wrapping.gradients.values()]
    optimizer._wrapping.passes = step["passes"]
    for index, value in (step["reduced"] | step["shares"]).items():
        gradient = gradients[index]
        gradient.parameter.grad = value.to(gradient.parameter.device)
        if index in step["shares"]:
            gradient.stage = Stage.LOCAL
        else:
            gradient.take_as_reduced()


class StructureHandler(_StateDictHandler):
    """Its `prepare_` methods come before the other handlers' work, and the inherited ones after it."""

    value: Structure

    def _state_dict(self) -> Any:
        self._parts = parts = self.value.parts()
        self._members = [(each, [dict(vars(each)[kind]) for kind in _MEMBERS]) for each in _eager(parts)]
        return self.value.state_dict(parts)

    def prepare_restore(self) -> None:
        """This process still has every layer and parameter that it had at the commit."""
        for module, members in self._members:
            for kind, saved in zip(_MEMBERS, members, strict=True):
                vars(module)[kind].clear()
                vars(module)[kind].update(saved)
        # The groups may have lost a parameter that only they had.
        parts = self.value.parts()
        parts.parameters = self._parts.parameters
        parts.take(json.loads(self._saved["layout"]))

    def prepare_sync(self, kinds: dict[str, str]) -> None:
        """`kinds` names the handler of each of the state's values."""
        parts = self.value.parts()
        wanted_kinds, wanted = broadcast_object((kinds, parts.layout()), name="elastic.layout")
        odd = min({name for name, _ in kinds.items() ^ wanted_kinds.items()}, default=None)
        differs = f'"{odd}" is not the same kind of value in both states, or is in only one.'
        require_compatible(parts.obstacle_to(wanted) if odd is None else differs)
        if rank() != 0:
            parts.take(wanted)

    def prepare_import(self, exported: dict[str, Any]) -> bool:
        """Returns whether the layout fits. The values of an edited script may load all the same."""
        parts, wanted = self.value.parts(), json.loads(exported["layout"])
        if fits := parts.obstacle_to(wanted) is None:
            parts.take(wanted)
        return fits

    def sync(self) -> None:
        state = broadcast_with_tensors(
            self.value.state_dict(), 0, "elastic.structure", self.value.parts().gpu()
        )
        self.value.load_state_dict(state)


def _eager(parts: Parts) -> list[torch.nn.Module]:
    """A scripted module cannot change its members."""
    return [each for each in parts.modules.values() if isinstance(each._parameters, dict)]
