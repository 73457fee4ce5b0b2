"""Sharing parameters and other objects between ranks."""

from typing import Any

import mxnet
from horovod.common import _objects
from horovod.common._calls import Request, wait_for_all
from horovod.common._objects import allgather_object
from horovod.common._weights import check_same_names
from horovod.mxnet._calls import calls, mxnet_errors

__all__ = ["allgather_object", "broadcast_object", "broadcast_parameters"]


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Give every rank the `obj` of `root_rank`.

    Args:
        obj: This rank's object, which must be picklable.
        root_rank: The global rank whose values all take.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.

    Returns:
        The root's object. On other ranks it is a copy.

    Raises:
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    return _objects.broadcast_object(obj, root_rank, name)


def _broadcast_when_made(parameter: Any, name: str, root_rank: int) -> None:
    initialise = parameter._init_impl

    def initialise_and_broadcast(*arguments: Any, **options: Any) -> None:
        del parameter._init_impl
        initialise(*arguments, **options)
        calls.broadcast_(parameter.data(), Request(name), root_rank).run()

    parameter._init_impl = initialise_and_broadcast


@mxnet_errors()
def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrite parameters with those of `root_rank`.

    A parameter whose shape is not known yet follows when the first forward pass makes it.

    Args:
        params: A dict of NDArrays or of Gluon's parameters.
        root_rank: The global rank whose values all take.
        prefix: Goes before the collectives' names, to tell several models apart.

    Raises:
        ValueError: `params` is not a dict.
        HorovodInternalError: The ranks' names, shapes or types differ, or a rank is lost.
    """
    if not hasattr(params, "items"):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}.")
    named = {f"{prefix or ''}{name}": value for name, value in params.items()}
    check_same_names(list(named), root_rank)
    started = []
    for name, value in named.items():
        try:
            tensor = value.data() if isinstance(value, mxnet.gluon.Parameter) else value
        except mxnet.gluon.parameter.DeferredInitializationError:
            _broadcast_when_made(value, name, root_rank)
        else:
            started.append(calls.broadcast_(tensor, Request(name), root_rank).start())
    wait_for_all(call.wait for call in started)
