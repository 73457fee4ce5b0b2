"""Resolves the deadlocks that arise when only some ranks make a backward pass.

Such a rank waits in one of the collectives of `NAMES`, while a rank without a pass waits for it in some
other collective. The engine sees the cycle, and calls `resolve` on the second rank's waiting thread.
"""

from collections.abc import Callable

# The allreduce with which ranks end a backward pass or begin an optimizer's step.
GRADIENT_EXCHANGE = "allreduce.DistributedOptimizer.gradients"
# The name of the collectives that compute the gradient of another collective.
BACKWARD = "backward pass"
BACKWARD_COLLECTIVES = [f"{verb}.{BACKWARD}" for verb in ("allreduce", "allgather", "alltoall")]
NAMES = [GRADIENT_EXCHANGE, *BACKWARD_COLLECTIVES]

# What to do about each name. A handler takes the id of the process set.
handlers: dict[str, Callable[[int], None]] = {}


def resolve(process_set_id: int, name: str) -> None:
    if name in handlers:
        handlers[name](process_set_id)
