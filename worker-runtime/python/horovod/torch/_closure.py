"""The closure of `optimizer.step(closure)`."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from horovod.common._objects import allgather_among_present
from horovod.common._reduce_ops import Sum
from horovod.torch._reduce_config import ReduceConfig


def reads_loss(kind: type[torch.optim.Optimizer]) -> bool:
    """Whether a step of `kind` may depend on the closure's loss. Of PyTorch's, only that of LBFGS does."""
    return issubclass(kind, torch.optim.LBFGS) or not kind.step.__module__.startswith("torch.optim.")


class ReducingClosure:
    """Runs the script's closure, and then synchronizes the gradients.

    With `config` it also reduces the loss, so that a line search takes the same path on every rank.
    """

    def __init__(
        self, closure: Callable[..., Any], synchronize: Callable[[], None], config: ReduceConfig | None
    ) -> None:
        self._closure, self._synchronize_gradients, self._config = closure, synchronize, config
        # Pairs of a reduced loss and this rank's own.
        self._losses: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = self._closure(*args, **kwargs)
        self._synchronize_gradients()
        if self._config is None:
            return own
        is_tensor = isinstance(own, torch.Tensor) and own.numel() == 1
        value = own.item() if is_tensor else own if isinstance(own, Real) else None
        everyone = allgather_among_present(value, "DistributedOptimizer.loss", self._config.process_set)
        if value is None:
            return own
        reduced = sum(each for each in everyone.values() if each is not None)
        reduced /= 1 if self._config.op == Sum else len(self._config.process_set.ranks)
        if is_tensor:
            # The optimizer may differentiate it, which must give this rank's share.
            with torch.enable_grad():
                number, reduced = reduced, own.clone()
            reduced.detach().fill_(number)
        self._losses.append((reduced, own))
        return reduced

    def as_on_this_rank(self, result: Any) -> Any:
        """What `step` should return for `result`: this rank's own loss in place of a reduced one."""
        return next((own for reduced, own in self._losses if reduced is result), result)
