"""What autograd knows of the backward pass that is running. PyTorch has no public interface for it."""

import sys
import weakref
from collections.abc import Callable

import torch
from horovod.torch._dynamo import dynamo_disable


def is_in_node() -> bool:
    """Whether this thread is computing a part of a backward pass, or running a hook for it."""
    return torch._C._current_autograd_node() is not None


def is_compiled() -> bool:
    """Whether compiled autograd runs the pass. It calls hooks from a graph, with no nodes or callbacks."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False)
    )


def is_accumulating() -> bool:
    """In a parameter's hook: whether the gradient may go to `.grad`, and not to `torch.autograd.grad`."""
    if is_compiled():
        return True
    try:
        return bool(torch._C._will_engine_execute_node(torch._C._current_autograd_node()))
    except RuntimeError:
        return False


class EndOfPass:
    """Runs `action` when the outermost backward pass has computed all its gradients.

    Only autograd keeps this object alive, so it goes away if the pass raises.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    @classmethod
    def schedule(cls, action: Callable[[], None], errors: list[BaseException]) -> "weakref.ref[EndOfPass]":
        """Call this from a hook. An error of `action` that `backward()` cannot raise goes to `errors`."""
        end = cls(action)
        end._queue()
        if is_compiled():
            # Autograd drops its callbacks just before `backward()` returns, and a finalizer cannot raise.
            weakref.finalize(end, _run_and_keep_error, action, errors)
        return weakref.ref(end)

    @dynamo_disable
    def _queue(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._run)

    @dynamo_disable
    def _run(self) -> None:
        # A nested pass, as under reentrant checkpointing, ends inside a node of the outer one.
        outer = torch._C._current_autograd_node()
        following = [] if outer is None else [node for node, _ in outer.next_functions if node is not None]
        if following:
            self._hooks = [node.register_prehook(self._queue) for node in following]
        else:
            self._action()


@dynamo_disable
def _run_and_keep_error(action: Callable[[], None], errors: list[BaseException]) -> None:
    try:
        action()
    except BaseException as error:
        errors.append(error)
