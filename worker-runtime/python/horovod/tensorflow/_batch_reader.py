"""Reads a rank's micro-batches ahead of its steps.

Workers are processes, because threads would share the global generators that augmentation draws from.
"""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from horovod.common._batch_schedule import MicroBatch
from horovod.common._global_batches import Share
from tensorflow.python.eager import context

# The micro-batches that each worker has been asked for.
_AHEAD = 2

Read = Callable[[MicroBatch], Any]
Finish = Callable[[Any, MicroBatch], Any]


class _NoContext:
    """Takes the place of TensorFlow's context in a worker, where an op would wait for threads it lacks."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(
            "TensorFlow cannot run in a worker of GlobalBatches, which is a forked process. Move those ops "
            "from the data set into `transform`, or set num_workers=0."
        )


def _serve(read: Read, connection: Connection, parents_ends: list[Connection]) -> None:
    # With these closed, a worker sees the end of its input as soon as its rank has gone.
    for each in parents_ends:
        each.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # No finalizer of an inherited object may call TensorFlow, and its context must outlive the process.
    gc.freeze()
    _kept, context._context = context._context, _NoContext()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            micro_batch = connection.recv()
            try:
                answer = pickle.dumps((read(micro_batch), None), pickle.HIGHEST_PROTOCOL)
            except Exception:
                answer = pickle.dumps((None, traceback.format_exc()))
            connection.send_bytes(answer)


class _Worker:
    """A process that reads, and a thread of the rank that takes its results over."""

    def __init__(self, read: Read, finish: Finish, earlier: "list[_Worker]") -> None:
        self._finish = finish
        self._connection, its_end = multiprocessing.Pipe()
        ends = [each._connection for each in (*earlier, self)]
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(read, its_end, ends), daemon=True
        )
        self._process.start()
        its_end.close()
        self._thread = ThreadPoolExecutor(1, "GlobalBatches")

    def submit(self, micro_batch: MicroBatch) -> "Future[Any]":
        return self._thread.submit(self._fetch, micro_batch)

    def _fetch(self, micro_batch: MicroBatch) -> Any:
        try:
            self._connection.send(micro_batch)
            arrays, failure = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise RuntimeError(
                f"A worker of GlobalBatches ended with the exit code {self._process.exitcode} while it read."
            ) from None
        if failure is not None:
            raise RuntimeError(f"Reading failed in a worker of GlobalBatches:\n{failure}")
        return self._finish(arrays, micro_batch)

    def close(self) -> None:
        self._process.kill()
        self._thread.shutdown(cancel_futures=True)
        self._process.join()
        self._connection.close()


class _InRank:
    """Reads on the script's thread. Only the finishing goes on behind its back."""

    def __init__(self, read: Read, finish: Finish) -> None:
        self._read, self._finish = read, finish
        self._thread = ThreadPoolExecutor(1, "GlobalBatches")

    def submit(self, micro_batch: MicroBatch) -> "Future[Any]":
        return self._thread.submit(self._finish, self._read(micro_batch), micro_batch)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class ReadAhead:
    def __init__(
        self, read: Read, finish: Finish, lane: Callable[[MicroBatch], int | None], workers: int
    ) -> None:
        """`read` runs in a worker, if there are any, and `finish` in a thread of the rank."""
        forked: list[_Worker] = []
        for _ in range(workers):
            forked.append(_Worker(read, finish, forked))
        self._readers: list[_Worker | _InRank] = [*forked] or [_InRank(read, finish)]
        self._lane, self._turns = lane, itertools.cycle(self._readers)
        self._reader_of_lane: dict[int, _Worker | _InRank] = {}
        self._upcoming: Iterator[MicroBatch] = iter(())
        self._asked: collections.deque[tuple[MicroBatch, Future[Any]]] = collections.deque()

    def take(self, share: Share, micro_batch: MicroBatch) -> Any:
        """One of the share's micro-batches. If it is not the next, what was read ahead is dropped."""
        if not self._asked or self._asked[0][0] != micro_batch:
            while self._asked:
                self._asked.pop()[1].cancel()
            self._upcoming = itertools.dropwhile(micro_batch.__ne__, share.upcoming())
        missing = _AHEAD * len(self._readers) + 1 - len(self._asked)
        for each in itertools.islice(self._upcoming, missing):
            self._asked.append((each, self._reader_of(each).submit(each)))
        return self._asked.popleft()[1].result()

    def _reader_of(self, micro_batch: MicroBatch) -> _Worker | _InRank:
        if (lane := self._lane(micro_batch)) is None:
            return next(self._turns)
        if lane not in self._reader_of_lane:
            self._reader_of_lane[lane] = next(self._turns)
        return self._reader_of_lane[lane]

    def close(self) -> None:
        for each in self._readers:
            each.close()
