"""Turns the gradients of a rank's micro-batches, each of a mean loss, into that of the whole step.

Autograd adds the micro-batches up as they are. The sum gets its weight once, when it is sent.
"""

from collections.abc import Sequence

import torch
from horovod.common._basics import size
from horovod.common._reduce_ops import Average
from horovod.torch._buckets import scale
from horovod.torch._gradient import Gradient, Stage
from horovod.torch._reducer import CHANGED_IN_INNER_LOOP
from horovod.torch._status import Tally
from horovod.torch._stopwatch import Stopwatch
from horovod.torch._wrapping import MicroBatchKind, all_wrappings
from horovod.torch.optimizer import _Distributed

# Whether the script is in a micro-batch, where a layer must not wait for other ranks.
is_open = False


class Accumulation:
    """One run through this rank's micro-batches of a step. It ends with `finish` or `abandon`."""

    def __init__(self, optimizers: Sequence[_Distributed], step_samples: int) -> None:
        for optimizer in optimizers:
            optimizer._follow_groups()
        self._wrappings = [optimizer._wrapping for optimizer in optimizers]
        self._reducer = optimizers[0]._reducer
        if self._reducer is not None:
            self._reducer.begin_micro_batches(self._wrappings)
        by_id = {key: each for wrapping in self._wrappings for key, each in wrapping.gradients.items()}
        self.gradients = [*by_id.values()]
        self._step_samples = step_samples
        # The sum so far counts each micro-batch as if it had this many samples.
        self._unit: int | None = None
        self._foreign = {
            each: _version(each)
            for wrapping in all_wrappings
            if wrapping not in self._wrappings
            for key, each in wrapping.gradients.items()
            if key not in by_id
        }
        # On one rank no hook sees that `.grad` has been cleared, but autograd adds to a dense one in place.
        self._witness: tuple[torch.Tensor, torch.Tensor] | None = None
        self._earlier = self._set_aside_earlier_work()
        self.device = self.gradients[0].parameter.device if self.gradients else torch.device("cpu")
        self.stopwatch = Stopwatch(self.device)

    def _set_aside_earlier_work(self) -> dict[Gradient, torch.Tensor]:
        """What `.grad` holds already must get no weight. The zeros of `set_to_none=False` can stay."""
        earlier = {
            each: value
            for each in self.gradients
            if (value := each.parameter.grad) is not None and _holds_work(each)
        }
        for gradient in self.gradients:
            if gradient in earlier or gradient.parameter.grad is None:
                gradient.clear()
        return earlier

    def begin_micro_batch(self, samples: int, kind: MicroBatchKind) -> None:
        if self._unit not in (None, samples):
            self._scale(self._unit / samples)
        self._unit = samples
        self._enter(kind)
        if kind is MicroBatchKind.LAST:
            weight = samples / self._step_samples
            averaged = samples * size() / self._step_samples
            for gradient in self.gradients:
                gradient.weight = averaged if gradient.config.op == Average else weight

    def end_micro_batch(self) -> None:
        for gradient, version in self._foreign.items():
            if _version(gradient) not in (version, None):
                raise RuntimeError(
                    f'A micro-batch reached "{gradient.name}", whose optimizer was not given to '
                    "GlobalBatches, so its gradient has no weight. Pass a list of all optimizers."
                )
        for gradient in self.gradients:
            if gradient.stage is not Stage.CLEARED and (
                gradient.parameter.grad is None or gradient.is_edited()
            ):
                raise RuntimeError(CHANGED_IN_INNER_LOOP)
        if self._reducer is None:
            self._require_same_witness()

    def _require_same_witness(self) -> None:
        if self._witness is None:
            held = ((each.parameter, each.parameter.grad) for each in self.gradients)
            dense = ((each, value) for each, value in held if value is not None and not value.is_sparse)
            self._witness = next(dense, None)
        elif self._witness[0].grad is not self._witness[1]:
            raise RuntimeError(CHANGED_IN_INNER_LOOP)

    def has_gradients(self) -> bool:
        return any(each.parameter.grad is not None and _holds_work(each) for each in self.gradients)

    def finish(self, tally: Tally) -> list[Tally]:
        """A collective. Make the gradients final, and return all ranks' tallies."""
        self.stopwatch.stop()
        if self._reducer is not None:
            tallies = self._reducer.end_micro_batches(self._wrappings, tally)
        else:
            tallies = [tally]
            self._scale((self._unit or 0) / self._step_samples)
            for gradient in self.gradients:
                if gradient.parameter.grad is not None:
                    gradient.take_as_reduced()
        self._close()
        with torch.no_grad():
            for gradient, value in self._earlier.items():
                gradient.add_reduced(value)
        self._earlier = {}
        return tallies

    def abandon(self) -> None:
        """Drop the gradients, which hold some micro-batches and not others."""
        self._close()
        for gradient in self.gradients:
            gradient.clear()
        self._earlier = {}

    def _scale(self, factor: float) -> None:
        if factor == 1:
            return
        if held := {each: value for each in self.gradients if (value := each.parameter.grad) is not None}:
            with torch.no_grad():
                scale([(each, factor) for each in held.values()])
            for gradient in held:
                gradient.stamp()

    def _enter(self, kind: MicroBatchKind | None) -> None:
        global is_open
        is_open = kind is not None
        for wrapping in self._wrappings:
            wrapping.micro_batch, wrapping.passes = kind, 0
        if self._reducer is not None:
            self._reducer.stopwatch = self.stopwatch if is_open else None

    def _close(self) -> None:
        self._enter(None)
        self._witness = None
        for gradient in self.gradients:
            gradient.weight = 1.0


def _holds_work(gradient: Gradient) -> bool:
    return gradient.stage is not Stage.CLEARED or gradient.is_edited()


def _version(gradient: Gradient) -> tuple[int, int] | None:
    value = gradient.parameter.grad
    return None if value is None else (id(value), value._version)
