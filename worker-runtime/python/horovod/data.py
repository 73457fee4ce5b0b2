"""Base classes for data loaders."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

__all__ = ["AsyncDataLoaderMixin", "BaseDataLoader"]

_END_OF_EPOCH = object()


class BaseDataLoader:
    """A subclass supplies `__len__` and `_iterate`, and may supply `_process_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())


class AsyncDataLoaderMixin:
    """Put this before `BaseDataLoader` among the bases, and a thread loads ahead, also across epochs.

    Args:
        async_loader_queue_size: How many batches may wait. With 0 there is no thread.
        debug_data_loader: Accepted for Horovod's sake. It changes nothing.
        *args: For the next base class.
        **kwargs: For the next base class.
    """

    def __init__(
        self, async_loader_queue_size: int = 64, debug_data_loader: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._ahead: tuple[threading.Thread, queue.Queue[Any], threading.Event] | None = None
        super().__init__(*args, **kwargs)

    def close_async_loader(self) -> None:
        """End the thread. The next epoch would start another."""
        if self._ahead is not None:
            (thread, batches, closing), self._ahead = self._ahead, None
            closing.set()
            while not batches.empty():
                batches.get()
            thread.join()

    def _load(self: Any, batches: "queue.Queue[Any]", closing: threading.Event) -> None:
        def put(item: object) -> bool:
            # Closing empties the queue, so a `put` that has passed this check cannot block for ever.
            if not closing.is_set():
                batches.put(item)
            return not closing.is_set()

        try:
            while all(map(put, self._iterate())) and put(_END_OF_EPOCH):
                pass
        except Exception as error:
            put(error)

    def __iter__(self: Any) -> Iterator[Any]:
        if self.async_loader_queue_size <= 0:
            yield from map(self._process_batch, self._iterate())
            return
        if self._ahead is None:
            shared = queue.Queue[Any](self.async_loader_queue_size), threading.Event()
            self._ahead = threading.Thread(target=self._load, args=shared, daemon=True), *shared
            self._ahead[0].start()
        batches = self._ahead[1]
        while (batch := batches.get()) is not _END_OF_EPOCH:
            if isinstance(batch, Exception):
                self.close_async_loader()
                raise batch
            yield self._process_batch(batch)
