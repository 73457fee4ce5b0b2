"""Tells that modules have the members that they had, far sooner than a walk through them would."""

import operator
from collections.abc import Iterable
from itertools import chain

import torch

_MEMBERS = operator.attrgetter(
    *("_parameters", "_buffers", "_modules"),
    *("_forward_pre_hooks", "_state_dict_hooks", "_state_dict_pre_hooks"),
)
_UNSAVED_BUFFERS = operator.attrgetter("_non_persistent_buffers_set")


def are_same(one: list[object], other: list[object]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


class ModuleWatch:
    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._modules = [*modules]
        # A scripted module has no dictionaries to look into.
        self._is_readable = all(isinstance(each._parameters, dict) for each in self._modules)
        self._names, self._members = self._read() if self._is_readable else ((), [])

    def _read(self) -> tuple[object, list[object]]:
        tables = [*chain.from_iterable(map(_MEMBERS, self._modules))]
        filled = [*filter(None, tables)]
        names = (
            [*map(len, tables)],
            [*chain.from_iterable(filled)],
            [*chain.from_iterable(map(_UNSAVED_BUFFERS, self._modules))],
            [*map(type, self._modules)],
        )
        return names, [*chain.from_iterable(map(dict.values, filled))]

    def is_unchanged(self) -> bool:
        if not self._is_readable:
            return False
        names, members = self._read()
        return names == self._names and are_same(members, self._members)
