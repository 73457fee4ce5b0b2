"""`GlobalBatches`."""

import gc
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import torch
from horovod.common._batch_schedule import MicroBatch
from horovod.common._global_batches import BaseGlobalBatches, Share
from horovod.common._reduce_ops import Average, Sum
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.common.process_sets import global_process_set
from horovod.torch._accumulation import Accumulation
from horovod.torch._status import Tally
from horovod.torch._stopwatch import Stopwatch
from horovod.torch._wrapping import MicroBatchKind
from horovod.torch.elastic._loader import Loader, seed_generators
from horovod.torch.elastic._step_order import StepOrder
from horovod.torch.optimizer import _Distributed

__all__ = ["GlobalBatches", "Step"]


class Step:
    """One step of `GlobalBatches`. Looping over it gives this rank's micro-batches, which may be none.

    Args:
        share: This rank's part of the step. Only `GlobalBatches` makes steps.
        order: Follows the script through the step.
        loader: Reads the micro-batches.
        on_accumulated: It is called at the end of each inner loop.
    """

    def __init__(
        self,
        share: Share,
        order: StepOrder,
        loader: Loader,
        on_accumulated: Callable[[Share, Accumulation], None],
    ) -> None:
        self._share, self._order, self._loader, self._on_accumulated = share, order, loader, on_accumulated
        self._micro_batches = share.micro_batches()
        self._current: MicroBatch | None = None
        self._records: dict[str, dict[MicroBatch, torch.Tensor | float]] = {}
        self._means: dict[str, float] = {}

    @property
    def number(self) -> int:
        """How many steps came before this one, in all epochs."""
        return self._share.step.start.step

    @property
    def epoch(self) -> int:
        """How many epochs came before this step's."""
        return self._share.step.start.epoch

    @property
    def samples(self) -> int:
        """How many samples the step has on all ranks together."""
        return self._share.step.samples

    @property
    def ends_epoch(self) -> bool:
        """Whether it is the last step of its epoch."""
        return self._share.step.end.epoch != self.epoch

    def __len__(self) -> int:
        return len(self._micro_batches)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accumulation = self._order.begin_inner_loop()
        self._records, began_with_pass = {}, True
        try:
            for micro_batch in self._micro_batches:
                if micro_batch.samples < self._share.step.micro_batch_size:
                    # A short one comes last, and its time cannot be compared with other ranks'.
                    accumulation.stopwatch.stop()
                data = self._loader.read(micro_batch, self._share)
                is_last = micro_batch is self._micro_batches[-1]
                kind = MicroBatchKind.LAST if is_last else MicroBatchKind.EARLIER
                accumulation.begin_micro_batch(micro_batch.samples, kind)
                seed_generators(micro_batch.seed("train"))
                self._current = micro_batch
                yield data
                self._order.require_in_inner_loop()
                accumulation.end_micro_batch()
                if micro_batch is self._micro_batches[0]:
                    began_with_pass = accumulation.has_gradients()
            self._take_means(accumulation.finish(self._tally()))
        except BaseException:
            self._order.abandon_inner_loop()
            raise
        finally:
            self._current = None
        self._order.end_inner_loop()
        if not began_with_pass:
            self._order.refuse_further_passes()
        seed_generators(self._share.step.seed("after"))
        self._on_accumulated(self._share, accumulation)

    def record(self, **values: torch.Tensor | float) -> None:
        """In the inner loop, note means over the present micro-batch for `mean`.

        Args:
            **values: Numbers, or tensors of one element, such as `loss=loss`.
        """
        if self._current is None:
            raise RuntimeError("step.record notes a value of a micro-batch, so call it in the inner loop.")
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                # The script may go on to change it in place.
                value = value.detach().clone()
            elif not isinstance(value, Real):
                raise TypeError(f"step.record needs one number for {name}, such as the micro-batch's mean.")
            self._records.setdefault(name, {})[self._current] = value

    def mean(self, name: str) -> float:
        """After the inner loop, the mean of a recorded value over the samples of all ranks.

        It is the same on every rank, and is no collective.

        Args:
            name: The keyword that `record` was given.

        Raises:
            KeyError: No rank has recorded it, or the inner loop has not ended.
        """
        if name not in self._means:
            raise KeyError(f"Call step.record({name}=...) in the inner loop, and step.mean after that loop.")
        return self._means[name]

    def _tally(self) -> Tally:
        records = {
            name: {each.start: (float(value), each.samples) for each, value in values.items()}
            for name, values in self._records.items()
        }
        return Tally(self.number, records)

    def _take_means(self, tallies: Sequence[Tally]) -> None:
        for name in {name for tally in tallies for name in tally.records}:
            # They are added in the samples' order, so that the bits do not depend on the shares.
            entries = sorted(entry for tally in tallies for entry in tally.records.get(name, {}).items())
            total = sum(value * samples for _, (value, samples) in entries)
            self._means[name] = total / sum(samples for _, (_, samples) in entries)


class GlobalBatches(BaseGlobalBatches):
    """Steps whose samples, random numbers and gradients do not depend on the number of ranks.

    Put it in the `TorchState`. Looping over it gives each `Step` that is left, and is a collective. Call
    `backward()` on a mean loss for each of a step's micro-batches, and after that the gradients are those
    of the mean over all its samples.

    Args:
        dataset: It has `__len__` and `__getitem__`, or is streamed and has `shard_lengths` and
            `read_shard(shard, start)`.
        optimizer: A `DistributedOptimizer`, or a list of all that the micro-batches reach.
        batch_size: The samples of one step, on all ranks together.
        micro_batch_size: The samples that a rank takes at a time.
        epochs: How often to go through the data set. With None there is no end.
        shuffle: Whether each epoch has an order of its own.
        seed: It decides that order, and the random numbers of each micro-batch.
        drop_last: Whether to leave out an epoch's last step if it is short.
        balance: Whether a rank that is clearly and lastingly slower gets fewer micro-batches.
        num_workers: How many processes read ahead for each rank, as in a `DataLoader`.
        collate_fn: Makes a micro-batch of a list of samples, as in a `DataLoader`.
        **loader_options: The `DataLoader`'s `multiprocessing_context`, `pin_memory`, `prefetch_factor`,
            `timeout` and `worker_init_fn`.
    """

    def __init__(
        self,
        dataset: Any,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        batch_size: int,
        micro_batch_size: int,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        balance: bool = True,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **loader_options: Any,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            epochs=epochs,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            balance=balance,
        )
        self._optimizers = _checked(optimizer)
        self._loader = Loader(self._samples, num_workers, collate_fn, loader_options)
        self._order: StepOrder | None = None
        # The stopwatch of each inner loop that has not been read yet, with how many micro-batches it timed.
        self._timed: deque[tuple[Stopwatch, int]] = deque()
        self._has_started_scalers = self._has_ended = False

    def __iter__(self) -> Iterator[Step]:
        if self._has_ended:
            warnings.warn(
                "GlobalBatches has been through all its epochs. Give it more as epochs=.", stacklevel=2
            )
        self._end_step()
        self._timed.clear()
        self._has_started_scalers = False
        for share in self._shares():
            order = self._order = StepOrder(self._optimizers, share.step.samples)
            seed_generators(share.step.seed("before"))
            try:
                yield Step(share, order, self._loader, self._on_accumulated)
                order.require_complete()
            finally:
                order.stop_watching()
            order.end()
        self._has_ended = True
        self.close()

    def _on_accumulated(self, share: Share, accumulation: Accumulation) -> None:
        self._count_as_done(share)
        sizes = [each.samples for each in share.micro_batches()]
        if full := sizes.count(share.step.micro_batch_size):
            self._timed.append((accumulation.stopwatch, full))
        if not (sizes or self._has_started_scalers):
            self._has_started_scalers = True
            _start_scalers(accumulation.device)
        seconds = self._timed[0][0].seconds() if self._timed else None
        self._current_sharing().record(None if seconds is None else seconds / self._timed.popleft()[1])

    def _end_step(self) -> None:
        if self._order is not None:
            self._order.end()

    def state_dict(self) -> dict[str, Any]:
        """The position and the settings. A step counts as done from the end of its inner loop.

        Raises:
            RuntimeError: It is called in the inner loop.
        """
        if (order := self._order) is not None and self._share is not None:
            if isinstance(sys.exc_info()[1], HostsUpdatedInterrupt):
                # `check_host_updates` has cut the step short, and `elastic.run` commits where it stands.
                order.abandon_inner_loop()
                if order.drop_unused_gradients():
                    self._position = self._share.step.start
                order.end()
                self._has_ended = False
            order.on_save()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._end_step()
        self._has_ended = False

    def close(self) -> None:
        """End the loader's workers, as the end of the last epoch does. They start again if needed."""
        self._loader.close()


def _checked(optimizer: object) -> list[_Distributed]:
    optimizers: list[Any] = [*optimizer] if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    for each in optimizers:
        if not isinstance(each, _Distributed):
            raise TypeError(
                f"GlobalBatches needs the result of hvd.DistributedOptimizer, not a {type(each).__name__}."
            )
        config = each._wrapping.config
        if config.op not in (Average, Sum) or config.process_set is not global_process_set:
            raise ValueError("GlobalBatches needs an optimizer of all ranks, with op=hvd.Average or hvd.Sum.")
    return [*dict.fromkeys(optimizers)]


def _start_scalers(device: torch.device) -> None:
    """A `GradScaler` cannot step until it has scaled a loss, which a rank with no micro-batch never has."""
    kind = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    for each in gc.get_objects():
        if issubclass(type(each), kind) and each.is_enabled() and each._scale is None:
            each.scale(torch.ones((), device=device))
