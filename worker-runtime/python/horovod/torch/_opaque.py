"""Keeps `torch.compile` out of Roundel's code, which works on raw addresses."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
R = TypeVar("R")

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
# What the compiler does with new frames on this thread, if anything. An older PyTorch does not tell.
_frame_callback = getattr(
    torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)


def opaque(function: Callable[P, R], module: str | None = None) -> Callable[P, R]:
    """A compiled caller breaks its graph here. With `module`, the result is a function of that module."""
    # Unlike torch.compiler.disable, this puts the compiler's slow import off. It takes no method.
    guarded = _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # The guard costs microseconds, which the hooks would pay twice for each parameter.
        return (guarded if is_compiling() or _frame_callback() is not None else function)(*args, **kwargs)

    # The compiler keeps a small cache for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(call, function)
    if module is not None:
        call.__module__, call.__qualname__ = module, function.__name__
    return call
