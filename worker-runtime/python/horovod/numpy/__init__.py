"""Horovod for NumPy arrays, with the calls of `horovod.torch`. For programs with no framework."""

from horovod.common._calls import BlockingCalls as _BlockingCalls
from horovod.common._collectives import Collectives as _Collectives
from horovod.common._handles import *
from horovod.common._interface import *
from horovod.common._objects import *
from horovod.numpy import elastic as elastic
from horovod.numpy._calls import ArrayCalls as _ArrayCalls
from horovod.numpy.compression import Compression as Compression

_collectives = _Collectives(_BlockingCalls(_ArrayCalls()))

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
