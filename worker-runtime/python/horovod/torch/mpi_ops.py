"""Collectives on PyTorch tensors. Those that return a new tensor at once are differentiable."""

from collections.abc import Callable as _Callable

import torch as _torch
from horovod.common import _basics, _handles
from horovod.common._calls import Request as _Request
from horovod.common._collectives import Collectives as _Collectives
from horovod.common._interface import *
from horovod.common._reduce_ops import UNSCALED as _UNSCALED
from horovod.common._reduce_ops import reduce_spec as _reduce_spec
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import _autograd, _sparse
from horovod.torch._calls import host_tensors as _host_tensors
from horovod.torch._dynamo import dynamo_disable as _dynamo_disable
from horovod.torch._dynamo import is_traced as _is_traced

_collectives = _Collectives(_autograd.differentiable)

allreduce = _dynamo_disable(_collectives.allreduce, __name__)
_allreduce_ = _dynamo_disable(_collectives.allreduce_)
allreduce_async = _dynamo_disable(_collectives.allreduce_async, __name__)
allreduce_async_ = _dynamo_disable(_collectives.allreduce_async_, __name__)
grouped_allreduce = _dynamo_disable(_collectives.grouped_allreduce, __name__)
grouped_allreduce_ = _dynamo_disable(_collectives.grouped_allreduce_, __name__)
grouped_allreduce_async = _dynamo_disable(_collectives.grouped_allreduce_async, __name__)
grouped_allreduce_async_ = _dynamo_disable(_collectives.grouped_allreduce_async_, __name__)
allgather = _dynamo_disable(_collectives.allgather, __name__)
allgather_async = _dynamo_disable(_collectives.allgather_async, __name__)
grouped_allgather = _dynamo_disable(_collectives.grouped_allgather, __name__)
grouped_allgather_async = _dynamo_disable(_collectives.grouped_allgather_async, __name__)
broadcast = _dynamo_disable(_collectives.broadcast, __name__)
broadcast_ = _dynamo_disable(_collectives.broadcast_, __name__)
broadcast_async = _dynamo_disable(_collectives.broadcast_async, __name__)
broadcast_async_ = _dynamo_disable(_collectives.broadcast_async_, __name__)
alltoall = _dynamo_disable(_collectives.alltoall, __name__)
alltoall_async = _dynamo_disable(_collectives.alltoall_async, __name__)
reducescatter = _dynamo_disable(_collectives.reducescatter, __name__)
reducescatter_async = _dynamo_disable(_collectives.reducescatter_async, __name__)
grouped_reducescatter = _dynamo_disable(_collectives.grouped_reducescatter, __name__)
grouped_reducescatter_async = _dynamo_disable(_collectives.grouped_reducescatter_async, __name__)
poll = _dynamo_disable(_handles.poll, __name__)
synchronize = _dynamo_disable(_handles.synchronize, __name__)
barrier = _dynamo_disable(_handles.barrier, __name__)
join = _dynamo_disable(_handles.join, __name__)


def allreduce_(
    tensor: _torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> _torch.Tensor:
    """Overwrite `tensor` with its reduction over all ranks.

    Args:
        tensor: This rank's input.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Multiplies each rank's input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        `tensor`.

    Raises:
        ValueError: An argument is not valid, or the tensor's type is not supported.
        HorovodInternalError: The ranks' calls do not match, or a rank is lost.
    """
    # The fast path. For a small tensor, the general path's Python calls take longer than the allreduce.
    if (
        not _is_traced()
        and (engine := _basics._engine) is not None
        and average is None
        and process_set is global_process_set
        and (name is None or type(name) is str)
    ):
        spec = _UNSCALED.get(op or Average)
        if spec is None or prescale_factor != 1.0 or postscale_factor != 1.0:
            spec = _reduce_spec(op or Average, prescale_factor, postscale_factor)
        if engine.try_allreduce(_host_tensors, tensor, name, spec):
            return tensor
    return _allreduce_(tensor, average, name, op, prescale_factor, postscale_factor, process_set)


@_dynamo_disable
def sparse_allreduce_async(
    tensor: _torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> _Callable[[], _torch.Tensor]:
    """Start summing or averaging a sparse tensor over all ranks.

    Args:
        tensor: This rank's input.
        name: Calls of one name are matched across ranks. Unnamed ones are matched in order.
        op: `Average` or `Sum`.
        process_set: The ranks that take part.

    Returns:
        A function that waits for the result, and returns it as a new sparse tensor.

    Raises:
        NotImplementedError: `op` is another one.
    """
    return _sparse.start_allreduce(tensor, _Request(name, process_set), op).wait
