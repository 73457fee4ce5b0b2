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
# Whether Dynamo is reading the caller's code. It is quicker than `is_compiling`.
is_traced = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)
# Gives None unless the compiler is intercepting this thread's frames. An older PyTorch cannot be asked, so
# there it may be doing so as soon as it is imported.
_frame_callback = getattr(
    torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)


def dynamo_disable(function: Callable[P, R], module: str | None = None) -> Callable[P, R]:
    """Wrap `function` so that a compiled caller breaks its graph there.

    With `module`, the wrapper counts as a function of that module, so that it pickles by name.
    """
    # Unlike torch.compiler.disable, this puts the compiler's slow import off. It takes no method.
    guarded = _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # The guard costs microseconds, which the hooks would pay twice for each parameter.
        return (guarded if is_compiling() or _frame_callback() is not None else function)(*args, **kwargs)

    # The compiler's cache for one code object is small, so each wrapper gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    functools.update_wrapper(call, function)
    if module is not None:
        call.__module__, call.__qualname__ = module, function.__name__
    return call
