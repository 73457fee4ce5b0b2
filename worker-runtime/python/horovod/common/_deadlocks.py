"""The collectives in which a backward pass may wait for a rank that makes no such pass.

If that rank waits for the first in another collective, the engine calls `resolve` on its waiting thread.
"""

from collections.abc import Callable

# Ends a backward pass, and begins a step.
GRADIENT_EXCHANGE = "allreduce.DistributedOptimizer.gradients"
# The name that the gradient of a collective takes.
BACKWARD = "backward pass"
BACKWARD_COLLECTIVES = [f"{verb}.{BACKWARD}" for verb in ("allreduce", "allgather", "alltoall")]
NAMES = [GRADIENT_EXCHANGE, *BACKWARD_COLLECTIVES]

# By name. Each takes the id of the process set.
handlers: dict[str, Callable[[int], None]] = {}


def resolve(process_set_id: int, name: str) -> None:
    if name in handlers:
        handlers[name](process_set_id)
