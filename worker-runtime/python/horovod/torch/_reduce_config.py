"""How an optimizer's gradients are reduced."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from horovod._roundel import Lasting, Operation, ReduceSpec, usable_cores
from horovod.common._basics import cross_size, engine, local_size
from horovod.common._calls import Request
from horovod.common._reduce_ops import Sum, reduce_spec
from horovod.common.process_sets import ProcessSet, _id_of
from horovod.torch import _streams
from horovod.torch._calls import calls, describe_lasting, host_tensors
from horovod.torch._lossy import LossyCompressor
from horovod.torch.compression import Compression, Compressor


def can_overlap(gradient: torch.Tensor) -> bool:
    """Whether reducing it during the backward pass gains anything.

    Within a host the work is all the processor's. With no core to spare, another thread would only take
    turns with the pass, and wait for its peers' turns.
    """
    is_processors_work = cross_size() == 1 and calls.current_stream(gradient) is None
    return not is_processors_work or usable_cores() > local_size() * torch.get_num_threads()


class ReduceConfig(NamedTuple):
    """What the user asked `DistributedOptimizer` to do with gradients."""

    spec: ReduceSpec
    compression: type[Compressor] | LossyCompressor
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def op(self) -> int:
        """Horovod's constant for the reduction."""
        return int(self.spec.op)

    def exact_sum(self) -> "ReduceConfig":
        return self._replace(spec=reduce_spec(Sum), compression=Compression.none)

    def start(self, tensor: torch.Tensor, name: str, lasting: Lasting | None = None) -> Callable[[], None]:
        """Start reducing `tensor` in place, and return the function that waits for it.

        `lasting` holds the tensor, if every rank will use its own again in each step.
        """
        assert not isinstance(self.compression, LossyCompressor)
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        compression, spec = calls.offload_compression(self.compression, [tensor], self.spec)
        compressed, context = compression.compress(tensor)
        staged = calls.contiguous(compressed)
        call = calls.allreduce_([staged], Request(name, self.process_set), spec)
        if lasting is not None and staged is tensor:
            call.tensors = [describe_lasting(tensor, lasting)]
        started = call.start(lazily=not can_overlap(tensor))

        def finish() -> None:
            result = compression.decompress(_streams.record_use(started.wait()[0]), context)
            if result is not tensor:
                tensor.copy_(result)

        return finish

    def start_concatenated(
        self, tensors: list[torch.Tensor], owner: object, name: str
    ) -> Callable[[], None] | None:
        """`start` for all of `tensors` as one, with no copy. None if the engine cannot reach them so."""
        assert not isinstance(self.compression, LossyCompressor)
        compression, spec = calls.offload_compression(self.compression, tensors[:1], self.spec)
        if compression is not Compression.none or calls.current_stream(tensors[0]) is not None:
            return None
        if (whole := host_tensors.concatenation(tensors, owner)) is None:
            return None
        full_name, set_id = Request(name).full_name("allreduce"), _id_of(self.process_set)
        work = engine().submit(
            Operation.allreduce(spec), [whole], full_name, set_id, lazily=not can_overlap(tensors[0])
        )

        def finish() -> None:
            work.wait()

        return finish
