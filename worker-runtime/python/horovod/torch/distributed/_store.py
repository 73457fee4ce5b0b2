"""The default group's store. The back end needs none, so it is opened only for a script that uses it."""

import functools
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store


def _forwarded(name: str) -> Any:
    return lambda self, *arguments: getattr(self._opened, name)(*arguments)


class LazyStore(Store):
    def __init__(self, open_store: Callable[[], Store]) -> None:
        super().__init__()
        self._open_store = open_store

    @functools.cached_property
    def _opened(self) -> Store:
        return self._open_store()

    add = _forwarded("add")
    check = _forwarded("check")
    compare_set = _forwarded("compare_set")
    delete_key = _forwarded("delete_key")
    get = _forwarded("get")
    num_keys = _forwarded("num_keys")
    set = _forwarded("set")
    wait = _forwarded("wait")
