"""Follows a script through one step of `GlobalBatches`, and refuses what would depend on the size."""

import enum
from collections.abc import Sequence

import torch
from horovod.torch._accumulation import Accumulation
from horovod.torch._gradient import Gradient
from horovod.torch._norms import norms
from horovod.torch._reducer import CHANGED_IN_INNER_LOOP
from horovod.torch.optimizer import _Distributed

_LEFT_EARLY = (
    "The inner loop of GlobalBatches was left before its end, so the step lacks micro-batches and its "
    "gradients were dropped. Use `continue` to leave one micro-batch out, or leave the outer loop too."
)
_SAVED_EARLY = (
    "The state was committed in the middle of a step of GlobalBatches. A rollback would go on with the next "
    "step and lose the rest of this one. Call state.commit() after optimizer.step()."
)
_IS_PAST = "This step of GlobalBatches is over. Run its inner loop before you ask for the next step."
_READ_AHEAD = (
    "A backward pass has followed an inner loop of GlobalBatches that began without one, so it seems that "
    "the micro-batches were taken ahead of their use. They would get the wrong weights and random numbers. "
    "Loop over the step itself, and not over a list or a prefetcher of it."
)


class Progress(enum.Enum):
    BEGUN = enum.auto()
    IN_INNER_LOOP = enum.auto()
    LEFT_EARLY = enum.auto()
    # The inner loop has ended, and no optimizer has stepped since.
    ACCUMULATED = enum.auto()
    STEPPED = enum.auto()
    # A commit has counted the step as done.
    SAVED = enum.auto()
    PAST = enum.auto()


def _in_inner_loop(call: str) -> RuntimeError:
    return RuntimeError(
        f"{call} was called in the inner loop of GlobalBatches, or before that had run to its end. Ranks "
        "get different numbers of micro-batches, so call it once, after that loop."
    )


def _refuse_pass(gradient: torch.Tensor) -> None:
    raise RuntimeError(_READ_AHEAD)


class StepOrder:
    """It watches the optimizers from the first inner loop on."""

    def __init__(self, optimizers: Sequence[_Distributed], samples: int) -> None:
        self._optimizers, self._samples = optimizers, samples
        self.progress = Progress.BEGUN
        self._accumulation: Accumulation | None = None
        self._was_cleared = False
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def begin_inner_loop(self) -> Accumulation:
        match self.progress:
            case Progress.IN_INNER_LOOP | Progress.LEFT_EARLY:
                raise RuntimeError(_LEFT_EARLY)
            case Progress.SAVED:
                raise RuntimeError(_SAVED_EARLY)
            case Progress.PAST:
                raise RuntimeError(_IS_PAST)
        self.stop_watching()
        self._accumulation = Accumulation(self._optimizers, self._samples)
        self.progress = Progress.IN_INNER_LOOP
        for optimizer in self._optimizers:
            optimizer._wrapping.watcher = self
        return self._accumulation

    def require_in_inner_loop(self) -> None:
        if self.progress is not Progress.IN_INNER_LOOP:
            raise RuntimeError(_IS_PAST if self.progress is Progress.PAST else _LEFT_EARLY)
        if self._was_cleared:
            raise RuntimeError(CHANGED_IN_INNER_LOOP)

    def end_inner_loop(self) -> None:
        self.progress = Progress.ACCUMULATED

    def refuse_further_passes(self) -> None:
        trained = (each.parameter for each in self._gradients() if each.parameter.requires_grad)
        self._hooks = [parameter.register_hook(_refuse_pass) for parameter in trained]

    def abandon_inner_loop(self) -> None:
        """It calls no collective, since an exception may be on its way."""
        if self._accumulation is not None and self.progress is Progress.IN_INNER_LOOP:
            self._accumulation.abandon()
            self.progress = Progress.LEFT_EARLY

    def drop_unused_gradients(self) -> bool:
        """Returns whether there were any. If they are not finite, a `GradScaler` has skipped the step."""
        if self._accumulation is None or self.progress is not Progress.ACCUMULATED:
            return False
        values = [value for each in self._gradients() if (value := each.parameter.grad) is not None]
        if not self._accumulation.has_gradients() or not all(each.isfinite().all() for each in norms(values)):
            return False
        self._accumulation.abandon()
        return True

    def _gradients(self) -> list[Gradient]:
        return [] if self._accumulation is None else self._accumulation.gradients

    def on_save(self) -> None:
        if self.progress is Progress.IN_INNER_LOOP:
            raise _in_inner_loop("state.commit()")
        if self.progress in (Progress.ACCUMULATED, Progress.STEPPED):
            self.progress = Progress.SAVED

    def on_step(self) -> None:
        match self.progress:
            case Progress.IN_INNER_LOOP:
                raise _in_inner_loop("optimizer.step()")
            case Progress.LEFT_EARLY:
                raise RuntimeError(_LEFT_EARLY)
            case Progress.SAVED:
                raise RuntimeError(_SAVED_EARLY)

    def on_stepped(self) -> None:
        # With a closure, the inner loop has run within the step.
        if self.progress is Progress.ACCUMULATED:
            self.progress = Progress.STEPPED
        self._remove_hooks()

    def on_synchronize(self) -> None:
        if self.progress is Progress.IN_INNER_LOOP:
            raise _in_inner_loop("optimizer.synchronize()")

    def on_zero_grad(self) -> None:
        # A rollback calls it too, maybe before Python has closed the loop. So the loop raises, if it goes on.
        self._was_cleared |= self.progress is Progress.IN_INNER_LOOP
        self._remove_hooks()

    def require_complete(self) -> None:
        """Before the outer loop goes on."""
        if self.progress in (Progress.IN_INNER_LOOP, Progress.LEFT_EARLY):
            raise RuntimeError(_LEFT_EARLY)

    def stop_watching(self) -> None:
        self.abandon_inner_loop()
        self._remove_hooks()
        for optimizer in self._optimizers:
            if optimizer._wrapping.watcher is self:
                optimizer._wrapping.watcher = None

    def end(self) -> None:
        self.stop_watching()
        self.progress, self._accumulation = Progress.PAST, None

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
