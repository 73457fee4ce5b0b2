"""Collectives on variables, and on anything that can be pickled."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from horovod.common import _objects
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow import _first_step, _ops, _reduce, _variables
from horovod.tensorflow._kernels import unconverted

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite each variable with that of `root_rank`. In a v1 graph, run the op that this returns."""
    # In tf-keras an optimizer's variables are a method or a list, depending on its age.
    listed = variables if isinstance(variables, Iterable) else variables()
    label = _reduce.label("HorovodBroadcast_variables", process_set)
    natives = _variables.distinct(listed)
    _first_step.note_broadcast(natives, root_rank)
    values = _ops.overwrite(natives, label, root_rank)
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(values)


def broadcast_global_variables(root_rank: int) -> Any:
    """Return an op that overwrites a v1 graph's global variables with those of `root_rank`."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "Eager mode has no global variables. Use hvd.broadcast_variables(model.variables, root_rank)."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts the global variables once a session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


@unconverted
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the `obj` of `root_rank`, at once. It needs no session, and adds nothing to a graph."""
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return `broadcast_object` as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@unconverted
def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's `obj` in rank order, at once."""
    return _objects.allgather_among(obj, name, process_set)
