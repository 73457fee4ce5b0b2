"""Resolves the deadlocks that arise when only some ranks start a collective, as in a backward pass.

Such a rank waits in one of the collectives of `NAMES`, while another rank waits for it in some
other collective. The engine sees the cycle, and calls `resolve` on the second rank's waiting thread.
"""

from collections.abc import Callable

# The allreduce with which ranks end a backward pass or begin an optimizer's step.
GRADIENT_EXCHANGE = "allreduce.DistributedOptimizer.gradients"
# The name of the collectives that compute the gradient of another collective.
BACKWARD = "backward pass"
BACKWARD_COLLECTIVES = [f"{verb}.{BACKWARD}" for verb in ("allreduce", "allgather", "alltoall")]
# The exchange in which `torch.distributed` asks for process sets, as it is named and as the engine sees it.
NEW_SETS = "torch.distributed.new_group"
NEW_SETS_ALLGATHER = f"allgather.{NEW_SETS}.t"
# The allreduce with which a rank says that it has done with `torch.distributed`.
DEPARTURE = "torch.distributed.destroy_process_group"
NAMES = [GRADIENT_EXCHANGE, *BACKWARD_COLLECTIVES, NEW_SETS_ALLGATHER, DEPARTURE]

# What to do about each name. A handler takes the id of the process set.
handlers: dict[str, Callable[[int], None]] = {}


def resolve(process_set_id: int, name: str) -> None:
    if name in handlers:
        handlers[name](process_set_id)
