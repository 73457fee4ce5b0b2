"""Horovod's small helpers."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from horovod.common import _build

T = TypeVar("T")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether Roundel has this framework, and the framework is installed."""
    return ext_base_name in ("torch", "tensorflow", "mxnet") and _build.is_installed(ext_base_name)


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and _build.cuda_built()


def mpi_built(verbose: bool = False) -> bool:
    return _build.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return _build.gloo_built()


def nccl_built(verbose: bool = False) -> bool:
    return bool(_build.nccl_built())


def ddl_built(verbose: bool = False) -> bool:
    return _build.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return _build.ccl_built()


@contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set variables for a while. None leaves one as it is."""
    changes = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741
    """`n` runs of near-equal length, the longer ones first."""
    length, longer = divmod(len(l), n)
    edges = [index * length + min(index, longer) for index in range(n + 1)]
    return [l[edges[index] : edges[index + 1]] for index in range(n)]


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Compares the first three numbers, so a release candidate counts as its release."""
    ours, theirs = (
        [*map(int, re.findall(r"\d+", re.split(r"[^\d.]", text)[0])), 0, 0, 0][:3] for text in (ver, target)
    )
    return ours >= theirs


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1
