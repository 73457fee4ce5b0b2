"""How the ranks agree on which gradients share a bucket."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from horovod.common._objects import allgather_among_present
from horovod.common.process_sets import ProcessSet
from horovod.torch._buckets import Bucket, FlatBucket, SingleTensorBucket, SparseBucket
from horovod.torch._gradient import Gradient
from horovod.torch._model_check import TensorMeta, require_same_meta
from horovod.torch.compression import Compression

# From this size on, copying a gradient into a bucket costs more than a collective of its own.
_MIN_SINGLE_TENSOR_BYTES = 512 << 10
# A bucket is small enough to be on its way while the backward pass goes on.
_MAX_BUCKET_BYTES = 2 << 20
# Both limits are this much higher on a GPU, which copies faster, and where NCCL needs megabytes to be fast.
_GPU_FACTOR = 12
# Only these may get several gradients in one tensor. A user's compressor may treat each differently.
_BUCKETABLE_COMPRESSORS = Compression.none, Compression.fp16, Compression.bf16

# Identifies a gradient across ranks: its name, and how many newer optimizers use that name too. It counts
# from the newest, because an older optimizer may be garbage that only some ranks have collected.
_Key = tuple[str, int]


class _Proposal(NamedTuple):
    """What one rank contributes to extending the plan."""

    metas: dict[_Key, TensorMeta]
    # The shares that this rank has, in the order of their arrival, and whether each is sparse.
    shares: dict[_Key, bool]
    # The numbers of gradients that no optimizer has any more.
    released: set[int]


class BucketPlan:
    """Numbers the gradients alike on every rank, and assigns them to buckets.

    A gradient enters the plan when some rank first has a share of it.
    """

    def __init__(self) -> None:
        self.gradients: dict[int, Gradient] = {}
        self.numbers: dict[Gradient, int] = {}
        self.buckets: dict[int, Bucket] = {}
        self._next_number = 0
        # Ranks that have called `join` know nothing of the numbers from this one on.
        self._first_provisional: int | None = None

    def bucket_of(self, gradient: Gradient) -> Bucket | None:
        return self.buckets.get(self.numbers.get(gradient, -1))

    def forget(self, gradient: Gradient) -> None:
        """Have `gradient` planned anew. Its old bucket sends zeros in its place."""
        self.numbers.pop(gradient, None)

    def extend(
        self, optimizers: Sequence[Iterable[Gradient]], shares: Sequence[Gradient], process_set: ProcessSet
    ) -> list[int]:
        """Agree with the other ranks on buckets for the unplanned `shares`, and return their numbers.

        `optimizers` holds the gradients of each optimizer, oldest first.
        """
        keys, owners = self._keys(optimizers)
        mine = _Proposal(
            {key: TensorMeta.of(gradient.parameter) for gradient, key in keys.items()},
            {keys[each]: getattr(each.parameter.grad, "is_sparse", False) for each in shares if each in keys},
            {number for number, each in self.gradients.items() if each.after_accumulating is None},
        )
        proposals: dict[int, _Proposal] = allgather_among_present(
            mine, "DistributedOptimizer.plan", process_set
        )
        is_sparse: dict[_Key, bool] = {}
        for proposal in proposals.values():
            for key, sparse in proposal.shares.items():
                is_sparse[key] = is_sparse.get(key, False) or sparse
        for key in is_sparse:
            require_same_meta(key[0], {rank: each.metas.get(key) for rank, each in proposals.items()})

        first = self._next_number
        if len(proposals) == len(process_set.ranks):
            self._drop(set.intersection(*(each.released for each in proposals.values())))
        elif self._first_provisional is None:
            self._first_provisional = first
        by_key = {key: gradient for gradient, key in keys.items()}
        self._add_buckets({by_key[key]: sparse for key, sparse in is_sparse.items()}, owners)
        return list(range(first, self._next_number))

    def drop_provisional(self) -> None:
        if (first := self._first_provisional) is not None:
            self._drop(range(first, self._next_number))
            self._next_number, self._first_provisional = first, None

    def _drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self.buckets[number]
            if self.numbers.get(gradient := self.gradients.pop(number)) == number:
                self.forget(gradient)

    def _keys(
        self, optimizers: Sequence[Iterable[Gradient]]
    ) -> tuple[dict[Gradient, _Key], dict[Gradient, int]]:
        """For each gradient that has no number: its key, and the newest optimizer that has it."""
        keys: dict[Gradient, _Key] = {}
        owners: dict[Gradient, int] = {}
        uses: Counter[str] = Counter()
        for owner, gradients in enumerate(reversed(optimizers)):
            for gradient in gradients:
                if gradient not in self.numbers and gradient not in keys:
                    keys[gradient], owners[gradient] = (gradient.name, uses[gradient.name]), owner
                    uses[gradient.name] += 1
        return keys, owners

    def _add_buckets(self, is_sparse: dict[Gradient, bool], owners: dict[Gradient, int]) -> None:
        # A pass may reach one optimizer and not another, so they share no bucket.
        runs: dict[object, list[list[Gradient]]] = {}
        room: dict[object, int] = {}
        for gradient, sparse in is_sparse.items():
            parameter = gradient.parameter
            factor = 1 if parameter.is_cpu else _GPU_FACTOR
            if sparse:
                self._add(SparseBucket, [gradient])
            elif (
                gradient.config.compression in _BUCKETABLE_COMPRESSORS
                and parameter.nbytes < _MIN_SINGLE_TENSOR_BYTES * factor
            ):
                kind = owners[gradient], parameter.dtype, parameter.device
                if room.get(kind, -1) < parameter.nbytes:
                    runs.setdefault(kind, []).append([])
                    room[kind] = _MAX_BUCKET_BYTES * factor
                runs[kind][-1].append(gradient)
                room[kind] -= parameter.nbytes
            else:
                self._add(SingleTensorBucket, [gradient])
        for run in (run for kind in runs.values() for run in kind):
            self._add(FlatBucket if len(run) > 1 else SingleTensorBucket, run)

    def _add(self, kind: type[Bucket], gradients: list[Gradient]) -> None:
        more = f" and {len(gradients) - 1} more" if len(gradients) > 1 else ""
        bucket = kind(f"{gradients[0].name}{more} (gradient {self._next_number})", gradients)
        for gradient in gradients:
            self.gradients[self._next_number], self.buckets[self._next_number] = gradient, bucket
            self.numbers[gradient] = self._next_number
            self._next_number += 1
