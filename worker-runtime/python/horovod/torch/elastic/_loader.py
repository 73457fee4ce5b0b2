"""Reads a rank's micro-batches ahead, through one `DataLoader` whose workers outlive each membership."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from horovod.common._batch_schedule import MicroBatch
from horovod.common._global_batches import Share, seed_host_generators
from horovod.common._samples import Samples
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

_OPTIONS = "multiprocessing_context", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn"


def seed_generators(seed: int) -> None:
    """Seed all global generators. `torch.manual_seed` would record a stack for each backend not in use."""
    seed_host_generators(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class _Failure:
    """An error in a worker. The `DataLoader` would raise it even for a micro-batch that is not wanted."""

    def __init__(self, where: str) -> None:
        self.error = ExceptionWrapper(where=where)


class _MicroBatches(Dataset[Any]):
    def __init__(self, samples: Samples, collate: Callable[[list[Any]], Any]) -> None:
        self._samples, self._collate = samples, collate

    def __getitem__(self, micro_batch: MicroBatch | None) -> Any:
        if micro_batch is None:
            return None
        try:
            return self._collate(self._samples.read(micro_batch, seed_generators))
        except Exception:
            if (worker := get_worker_info()) is None:
                raise
            return _Failure(f"in DataLoader worker process {worker.id}")


def _unchanged(data: Any) -> Any:
    return data


def _start_worker(dataset: Any, start: Callable[[int], object] | None, number: int) -> None:
    # A script expects its own data set there.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if start is not None:
        start(number)


class _Requests:
    """The sampler. It never ends, so that the workers stay. None asks for nothing."""

    def __init__(self, samples: Samples, workers: int) -> None:
        self._samples, self._workers = samples, workers
        # What the loader has been asked for and has not given yet.
        self.pending: deque[MicroBatch | None] = deque()
        self._source: Iterator[MicroBatch | None] = iter(())
        self._sent = 0

    def __iter__(self) -> Iterator[MicroBatch | None]:
        while True:
            self.pending.append(request := next(self._source, None))
            self._sent += 1
            yield request

    def lead_to(self, wanted: MicroBatch, share: Share) -> None:
        """Make `wanted` the next request, if a resize, new shares or the script have changed the course."""
        if not self._workers:
            self._source = iter([wanted])
        elif next(filter(None, self.pending), None) != wanted:
            self.pending = deque([None] * len(self.pending))
            self._source = self._by_lane(itertools.dropwhile(wanted.__ne__, share.upcoming()))

    def _by_lane(self, upcoming: Iterator[MicroBatch]) -> Iterator[MicroBatch | None]:
        """The workers get requests in turn. Each lane of a stream waits for the one that has it open."""
        readers: dict[int, int] = {}
        for micro_batch in upcoming:
            if (lane := self._samples.lane(micro_batch)) is not None:
                reader = readers.setdefault(lane, self._sent % self._workers)
                yield from [None] * ((reader - self._sent) % self._workers)
            yield micro_batch


class Loader:
    def __init__(
        self,
        samples: Samples,
        workers: int,
        collate: Callable[[list[Any]], Any] | None,
        options: dict[str, Any],
    ) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(
                f"GlobalBatches takes no {min(unknown)}. Of the DataLoader's other options it passes on "
                f"{', '.join(_OPTIONS)}."
            )
        start = functools.partial(_start_worker, samples.dataset, options.get("worker_init_fn"))
        options = options | {"worker_init_fn": start}
        self._samples, self._workers = samples, workers
        self._make_loader = functools.partial(
            DataLoader,
            _MicroBatches(samples, collate or default_collate),
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            # Otherwise it would draw from the global one.
            generator=torch.Generator(),
            **options,
        )
        self._prepare()

    def _prepare(self) -> None:
        self._requests = _Requests(self._samples, self._workers)
        self._loader = self._make_loader(sampler=self._requests)
        self._results: Iterator[Any] | None = None

    def read(self, micro_batch: MicroBatch, share: Share) -> Any:
        """The collated samples of one of the share's micro-batches."""
        self._requests.lead_to(micro_batch, share)
        try:
            if self._results is None:
                self._results = iter(self._loader)
            data = next(self._results)
            while self._requests.pending.popleft() is None:
                data = next(self._results)
        except BaseException:
            # The requests and the results may be out of step.
            self.close()
            raise
        if isinstance(data, _Failure):
            data.error.reraise()
        return data

    def close(self) -> None:
        """End the workers and close the shards. The next `read` starts them again."""
        if self._results is None:
            return
        if stop_workers := getattr(self._results, "_shutdown_workers", None):
            stop_workers()
        self._samples.close()
        self._prepare()
