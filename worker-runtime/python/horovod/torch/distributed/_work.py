"""The `Work` objects that collectives return."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch
from horovod import _roundel
from horovod.common.exceptions import _MismatchError
from horovod.torch._calls import calls
from horovod.torch.distributed import _futures, _watchdog
from horovod.torch.distributed._futures import Future, Origin
from horovod.torch.distributed._transfers import Transfer
from torch._C import _distributed_c10d


@functools.cache
def _stream_for(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def _side_stream(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Whichever thread finishes a collective must not make the stream of the model wait for it."""
    return torch.cuda.stream(_stream_for(tensor.device)) if tensor.is_cuda else nullcontext()


def conclude(transfer: Transfer, wait: Callable[[], _roundel.Outcome], seconds: float) -> None:
    """Wait for the engine, and put the results in their places."""
    try:
        transfer.finish(_watchdog.limited(wait, transfer.call, seconds))
    except _MismatchError as error:
        raise type(error)(f"{transfer.call}: {error}") from None


class Work(_distributed_c10d.Work):
    """One collective, or one message.

    Args:
        transfer: What it does.
        origin: Its group and its name.
        handle: The engine's, or None if it has been concluded.
        seconds: How long a wait may take.
        on_end: It is called once, when the name is free again.
    """

    def __init__(
        self,
        transfer: Transfer,
        origin: Origin,
        handle: _roundel.Work | None = None,
        seconds: float = 0,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        # The results alone outlive the transfer, with its copies.
        self._call, self._results = transfer.call, transfer.results
        self._pending = None if handle is None else (transfer, handle)
        self._origin, self._seconds, self._on_end = origin, seconds, on_end
        self._is_message = transfer.is_message
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._finished_on_gpu: torch.cuda.Event | None = None
        self._future: Future | None = None

    def settle(self) -> None:
        """Bring it to its end, and keep its error for `wait`."""
        with self._lock:
            if self._pending is None:
                return
            transfer, handle = self._pending
            source = transfer.inputs[0]
            try:
                with _side_stream(source):
                    conclude(transfer, lambda: handle.wait(calls.current_stream(source)), self._seconds)
                    if source.is_cuda:
                        self._finished_on_gpu = _stream_for(source.device).record_event()
            except Exception as error:
                # A signal handler's error leaves the collective in flight.
                if not handle.is_done():
                    raise
                self._error = error
            self._pending = None
            self._on_end()

    def has_left_engine(self) -> bool:
        return (pending := self._pending) is None or pending[1].is_done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # C++ passes zero for no timeout.
        if timeout and not self._watch().ended.wait(timeout.total_seconds()):
            raise _watchdog.CollectiveTimeoutError(self._call, timeout.total_seconds())
        self.settle()
        if self._error is not None:
            raise self._error
        if self._finished_on_gpu is not None:
            torch.cuda.current_stream(self._finished_on_gpu.device).wait_event(self._finished_on_gpu)
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if (pending := self._pending) is not None and not pending[1].poll():
            return False
        self.settle()
        return self._finished_on_gpu is None or bool(self._finished_on_gpu.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Future:
        future = self._watch()
        # A message may be answered only after the pass.
        if not self._is_message:
            future.hold_backward_pass()
        return future

    def _watch(self) -> Future:
        if self._future is None:
            self._future = future = Future(self._origin, self._results)

            def complete() -> None:
                with _side_stream(self._results[0]) if self._results else nullcontext():
                    future.settle(self.result)

            if self._pending is None:
                future.settle(self.result)
            else:
                _futures.in_background(complete)
        return self._future


class Coalesced(_distributed_c10d.Work):
    """The calls that were made under PyTorch's coalescing manager."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
