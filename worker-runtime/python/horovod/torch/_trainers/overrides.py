"""Changes attributes of a trainer's objects for the length of one call."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Overrides(contextlib.ExitStack):
    """It writes past `__setattr__`, with which a `DataLoader` guards its sampler."""

    def set(self, owner: object, name: str, value: object) -> None:
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the stock function as its first argument."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))
