"""The closure of `optimizer.step(closure)`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from horovod.common._objects import allgather_among_present
from horovod.common._reduce_ops import Sum
from horovod.torch._transport import Transport


def reads_loss(kind: type[torch.optim.Optimizer]) -> bool:
    """Whether its step may depend on the closure's loss. Of PyTorch's own, only that of LBFGS does."""
    return issubclass(kind, torch.optim.LBFGS) or not kind.step.__module__.startswith("torch.optim.")


class ReducingClosure:
    """Leaves the gradients final. With `transport` it returns the loss of all ranks, for a line search."""

    def __init__(
        self, closure: Callable[..., Any], settle: Callable[[], None], transport: Transport | None
    ) -> None:
        self._closure, self._settle, self._transport = closure, settle, transport
        # Pairs of a reduced loss and this rank's own.
        self._losses: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = self._closure(*args, **kwargs)
        self._settle()
        if self._transport is None:
            return own
        is_tensor = isinstance(own, torch.Tensor) and own.numel() == 1
        value = own.item() if is_tensor else own if isinstance(own, Real) else None
        everyone = allgather_among_present(value, "DistributedOptimizer.loss", self._transport.process_set)
        if value is None:
            return own
        reduced = sum(each for each in everyone.values() if each is not None)
        reduced /= 1 if self._transport.op == Sum else len(self._transport.process_set.ranks)
        if is_tensor:
            # The optimizer may differentiate it, which must give this rank's share.
            with torch.enable_grad():
                number, reduced = reduced, own.clone()
            reduced.detach().fill_(number)
        self._losses.append((reduced, own))
        return reduced

    def as_on_this_rank(self, result: Any) -> Any:
        """What the step returns."""
        return next((own for reduced, own in self._losses if reduced is result), result)
