"""Saves, restores and syncs what lies between the values of a `TorchState`.

That is their layout, the parameters that only an optimizer has, and gradients that no step has used yet.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from horovod.common._basics import rank
from horovod.common._objects import broadcast_object
from horovod.common._state_compatibility import require_compatible
from horovod.torch._gradient import Gradient, Stage
from horovod.torch._lossy import LossyCompressor
from horovod.torch._objects import broadcast_with_tensors, is_plain_tensor
from horovod.torch.elastic._handlers import _StateDictHandler
from horovod.torch.elastic._layout import Parts
from horovod.torch.elastic._module_watch import ModuleWatch, are_same
from horovod.torch.optimizer import _Distributed
from torch.utils._pytree import tree_flatten

# Its key in a checkpoint. No keyword can have this name.
STRUCTURE = "torch.structure"

_MEMBERS = "_parameters", "_buffers", "_modules", "_forward_pre_hooks"


_FORM = operator.attrgetter("shape", "dtype", "is_cpu", "requires_grad")


class _Survey:
    """The structure at one time. Most commits find it as it was, and need not work it out again."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.parts = Parts(values)
        self.layout = json.dumps(self.parts.layout())
        self.members = [(each, [dict(vars(each)[kind]) for kind in _MEMBERS]) for each in _eager(self.parts)]
        self._tensors = [*self.parts.parameters.values(), *self.parts.buffers.values()]
        self._watch = ModuleWatch(self.parts.modules.values())
        # A lazy module's tensor has no shape to ask for.
        is_lazy = any(map(torch.nn.parameter.is_lazy, self._tensors))
        self._objects, self._forms = self._read_objects(values), None if is_lazy else self._read_forms(values)

    def _read_objects(self, values: Mapping[str, Any]) -> list[object]:
        groups = (group["params"] for each in self.parts.optimizers.values() for group in each.param_groups)
        return [*values.values(), *chain.from_iterable(groups)]

    def _read_forms(self, values: Mapping[str, Any]) -> object:
        return (
            [*values],
            [
                [len(group["params"]) for group in each.param_groups]
                for each in self.parts.optimizers.values()
            ],
            [each.training for each in self.parts.modules.values()],
            [*map(_FORM, self._tensors)],
        )

    def still_holds(self, values: Mapping[str, Any]) -> bool:
        return (
            self._forms is not None
            and self._watch.is_unchanged()
            and are_same(self._read_objects(values), self._objects)
            and self._read_forms(values) == self._forms
        )


class Structure:
    def __init__(self, values: Callable[[], Mapping[str, Any]]) -> None:
        self._values = values

    def parts(self) -> Parts:
        return Parts(self._values())

    def wrapped(self) -> dict[str, _Distributed]:
        return {name: each for name, each in self._values().items() if isinstance(each, _Distributed)}

    def lossy_gradients(self) -> Iterator[Gradient]:
        for optimizer in self.wrapped().values():
            if isinstance(optimizer._wrapping.config.compression, LossyCompressor):
                yield from optimizer._wrapping.gradients.values()

    def survey(self, last: "_Survey | None" = None) -> "_Survey":
        values = self._values()
        return last if last is not None and last.still_holds(values) else _Survey(values)

    def state_dict(self, survey: "_Survey | None" = None) -> dict[str, Any]:
        survey = survey or self.survey()
        return {
            "layout": survey.layout,
            "loose": self._otherwise_unsaved(survey.parts.loose),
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
        self._survey = self.value.survey(vars(self).get("_survey"))
        # It is this rank's own, and as large as the model, so no other rank and no checkpoint gets it.
        self._feedback = {each: each.feedback for each in self.value.lossy_gradients()}
        return self.value.state_dict(self._survey)

    def prepare_restore(self) -> None:
        """This process still has every layer and parameter that it had at the commit."""
        for gradient in self.value.lossy_gradients():
            gradient.feedback = self._feedback.get(gradient)
        for module, members in self._survey.members:
            for kind, saved in zip(_MEMBERS, members, strict=True):
                vars(module)[kind].clear()
                vars(module)[kind].update(saved)
        # The groups may have lost a parameter that only they had.
        parts = self.value.parts()
        parts.parameters = self._survey.parts.parameters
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
