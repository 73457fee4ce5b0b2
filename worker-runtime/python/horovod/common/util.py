"""Horovod's small helpers."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from horovod.common import _build

T = TypeVar("T")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether Roundel has this framework, and the framework is installed.

    Args:
        ext_base_name: "torch", "tensorflow" or "mxnet".
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return ext_base_name in ("torch", "tensorflow", "mxnet") and _build.is_installed(ext_base_name)


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the framework is available, and there is a CUDA driver.

    Args:
        ext_base_name: "torch", "tensorflow" or "mxnet".
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return extension_available(ext_base_name) and _build.cuda_built()


def mpi_built(verbose: bool = False) -> bool:
    """Whether there is an MPI library.

    Args:
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return _build.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    """True. Roundel's own links do all that Horovod uses Gloo for.

    Args:
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return _build.gloo_built()


def nccl_built(verbose: bool = False) -> bool:
    """Whether there is an NCCL library and a CUDA driver.

    Args:
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return bool(_build.nccl_built())


def ddl_built(verbose: bool = False) -> bool:
    """False. Roundel has no back end for IBM's DDL.

    Args:
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return _build.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    """False. Roundel has no back end for oneCCL.

    Args:
        verbose: Accepted for Horovod's sake. It changes nothing.
    """
    return _build.ccl_built()


@contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set environment variables for the length of a `with` block.

    Args:
        **kwargs: The values, by name. None leaves a variable as it is.
    """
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
    """Cut a sequence into runs of near-equal length.

    Args:
        l: The sequence.
        n: How many runs to make.

    Returns:
        The runs, the longer ones first.
    """
    length, longer = divmod(len(l), n)
    edges = [index * length + min(index, longer) for index in range(n + 1)]
    return [l[edges[index] : edges[index + 1]] for index in range(n)]


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether `ver` is at least `target`. A release candidate counts as its release.

    Args:
        ver: The version to judge, of which the first three numbers count.
        target: The lowest version that passes.
    """
    ours, theirs = (
        [*map(int, re.findall(r"\d+", re.split(r"[^\d.]", text)[0])), 0, 0, 0][:3] for text in (ver, target)
    )
    return ours >= theirs


def num_rank_is_power_2(num_rank: int) -> bool:
    """Whether a number of ranks is a power of two.

    Args:
        num_rank: The number.
    """
    return num_rank > 0 and num_rank.bit_count() == 1
