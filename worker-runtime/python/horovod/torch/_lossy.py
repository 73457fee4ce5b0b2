"""Compressors that lose part of each gradient, and send that part later. This is error feedback."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from horovod._roundel import ReduceOp, ReduceSpec
from horovod.common._calls import Request
from horovod.torch import _streams
from horovod.torch._calls import calls
from horovod.torch._copies import views_of


class Feedback(NamedTuple):
    """What one rank keeps of one gradient between steps. It never changes, so a commit need not copy it."""

    # What the rank has yet to send.
    residual: torch.Tensor
    # For `low_rank`, the right factor of the last step.
    factor: torch.Tensor | None = None


# Waits, and gives each gradient's result and its new feedback.
Finish = Callable[[], list[tuple[torch.Tensor, Feedback | None]]]


class LossyCompressor(ABC):
    """It needs a state for each gradient, so only `DistributedOptimizer` takes it."""

    def compress(self, tensor: Any) -> NoReturn:
        raise ValueError(f"{self} keeps a state between steps, so only DistributedOptimizer can use it.")

    decompress = compress

    @abstractmethod
    def start(
        self,
        values: Sequence[torch.Tensor],
        factors: Sequence[torch.Tensor | None],
        request: Request,
        spec: ReduceSpec,
    ) -> Finish:
        """Start reducing `values`, which are float32, hold the residuals already, and may be overwritten."""


def _stage(request: Request, name: str) -> Request:
    return request._replace(name=f"{request.name}, {name}")


def _finite(residual: torch.Tensor) -> torch.Tensor:
    """A `GradScaler` skips the step of an overflow, which must not spoil all later ones."""
    return residual.nan_to_num_(0.0, 0.0, 0.0)


# So many elements share a scale.
_BLOCK = 512
_LEVELS = 127


def _quantize(blocks: torch.Tensor) -> torch.Tensor:
    """Gives rows of bytes, each a block and then its scale. What is lost stays in `blocks`."""
    scales = (blocks.abs().amax(1, keepdim=True) / _LEVELS).clamp_min_(torch.finfo(torch.float32).tiny)
    levels = (blocks / scales).round_()
    blocks.addcmul_(levels, scales, value=-1)
    return torch.cat([levels.to(torch.int8), scales.view(torch.int8)], 1)


def _dequantize(rows: torch.Tensor) -> torch.Tensor:
    scales = _streams.record_use(rows)[:, _BLOCK:].flatten().view(torch.float32)
    return rows[:, :_BLOCK] * scales[:, None]


@dataclass(frozen=True)
class Int8Compressor(LossyCompressor):
    """Each rank adds up one part of all ranks' bytes in float32, and sends its sum to all, as bytes again."""

    def __str__(self) -> str:
        return "Compression.int8"

    def start(
        self,
        values: Sequence[torch.Tensor],
        factors: Sequence[torch.Tensor | None],
        request: Request,
        spec: ReduceSpec,
    ) -> Finish:
        ranks, rank = len(request.process_set.ranks), request.process_set.rank()
        padding = values[0].new_zeros(-sum(each.numel() for each in values) % (ranks * _BLOCK))
        lost = torch.cat([*(each.flatten() for each in values), padding])
        scattering = calls.alltoall(_quantize(lost.view(-1, _BLOCK)), None, _stage(request, "parts")).start()
        shapes = [each.shape for each in values]

        def finish() -> list[tuple[torch.Tensor, Feedback | None]]:
            total = _dequantize(scattering.wait().tensor).unflatten(0, (ranks, -1)).sum(0)
            gathering = calls.allgather([_quantize(total)], _stage(request, "sums")).start()
            _streams.record_use(lost).view(ranks, -1)[rank] += total.flatten()
            residuals = map(Feedback, views_of(_finite(lost), shapes))
            result = _dequantize(gathering.wait()[0]).flatten()
            if spec.op == ReduceOp.Average:
                result /= ranks
            return [*zip(views_of(result, shapes), residuals, strict=True)]

        return finish


# A matrix whose factors would not be this many times smaller is sent whole.
_MIN_COMPRESSION = 2


@dataclass(frozen=True)
class LowRankCompressor(LossyCompressor):
    """Sends each matrix as two thin factors, from one step of power iteration. This is PowerSGD.

    A gradient's first dimension makes the rows, and its others the columns. Vectors are sent whole.

    Args:
        rank: The factors' number of columns. From 2 to 8 is usual, and more loses less.
    """

    rank: int

    def __post_init__(self) -> None:
        if type(self.rank) is not int or self.rank < 1:
            raise ValueError(f"The rank of low_rank must be an integer of at least 1, not {self.rank!r}.")

    def __str__(self) -> str:
        return f"Compression.low_rank({self.rank})"

    def _is_worth_it(self, value: torch.Tensor) -> bool:
        if value.dim() < 2 or not value.numel():
            return False
        return _MIN_COMPRESSION * self.rank * (len(value) + value[0].numel()) <= value.numel()

    def _first_factor(self, matrix: torch.Tensor) -> torch.Tensor:
        """It is the same on all ranks, and draws none of the script's numbers."""
        generator = torch.Generator("cpu").manual_seed(0)
        shape = matrix.shape[1], self.rank
        return torch.randn(shape, generator=generator, dtype=matrix.dtype, device="cpu").to(matrix.device)

    def start(
        self,
        values: Sequence[torch.Tensor],
        factors: Sequence[torch.Tensor | None],
        request: Request,
        spec: ReduceSpec,
    ) -> Finish:
        matrices = {index: each.flatten(1) for index, each in enumerate(values) if self._is_worth_it(each)}
        earlier = {
            index: self._first_factor(matrix) if (factor := factors[index]) is None else factor
            for index, matrix in matrices.items()
        }
        sent = [
            matrices[index] @ earlier[index] if index in matrices else each
            for index, each in enumerate(values)
        ]
        wait_for_lefts = _start_allreduce(sent, _stage(request, "left factors"), spec)

        def finish() -> list[tuple[torch.Tensor, Feedback | None]]:
            results: list[tuple[torch.Tensor, Feedback | None]] = [(each, None) for each in wait_for_lefts()]
            if not matrices:
                return results
            lefts = {index: torch.linalg.qr(results[index][0]).Q for index in matrices}
            own = {index: _streams.record_use(each).T @ lefts[index] for index, each in matrices.items()}
            wait_for_rights = _start_allreduce([*own.values()], _stage(request, "right factors"), spec)
            for index, matrix in matrices.items():
                _finite(matrix.addmm_(lefts[index], own[index].T, alpha=-1))
            for index, right in zip(matrices, wait_for_rights(), strict=True):
                shape, factor = values[index].shape, right.where(right.isfinite(), earlier[index])
                results[index] = (
                    (lefts[index] @ right.T).view(shape),
                    Feedback(matrices[index].view(shape), factor),
                )
            return results

        return finish


def _start_allreduce(
    tensors: list[torch.Tensor], request: Request, spec: ReduceSpec
) -> Callable[[], list[torch.Tensor]]:
    """Of copies of `tensors`, in one collective."""
    started = calls.allreduce_([torch.cat([each.flatten() for each in tensors])], request, spec).start()
    return lambda: views_of(_streams.record_use(started.wait()[0]), [each.shape for each in tensors])
