"""Futures for collectives, and the threads that complete them."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from horovod.torch._backward import EndOfPass

# How long an exit waits for callbacks. A thread that is in PyTorch's C++ when Python ends aborts the process.
EXIT_TIMEOUT_SECONDS = 10


@dataclass
class Origin:
    """The collective that a future, and those chained to it, stem from.

    Their callbacks run at other moments on each rank. So a collective that a callback makes in the same
    group is named after this one, and takes no place in the group's order.
    """

    group: object
    name: str
    numbers: Iterator[int] = field(default_factory=itertools.count)


class _Callback(threading.local):
    # That of the future whose callback this thread is running.
    origin: Origin | None = None


callback = _Callback()


class Future(torch.futures.Future[Any]):
    """Its errors keep their types, also on the way through DDP's reducer.

    Args:
        origin: The collective.
        placeholder: The value that C++ finds after an error, which Python cannot store where C++ looks.
    """

    def __init__(self, origin: Origin, placeholder: list[torch.Tensor]) -> None:
        super().__init__(devices=[*{each.device for each in placeholder if each.is_cuda}])
        self._origin, self._placeholder = origin, placeholder
        self.ended = threading.Event()

    def settle(self, compute: Callable[[], object]) -> None:
        try:
            value = compute()
        except Exception as error:
            self._set_unwrap_func(_raising(error))
            value = self._placeholder[0] if self._placeholder else None
        self.ended.set()
        self.set_result(value)

    def hold_backward_pass(self) -> None:
        """In a backward pass, have that wait for this future, and raise its error."""
        if torch._C._current_graph_task_id() != -1:
            EndOfPass.schedule(self.wait, [])

    def wait(self) -> Any:
        # Ctrl-C cannot end PyTorch's own wait.
        self.ended.wait()
        return super().wait()

    def add_done_callback(self, function: Callable[[Any], object]) -> None:
        origin = self._origin

        def run(done: object) -> None:
            outer, callback.origin = callback.origin, origin
            try:
                function(done)
            finally:
                callback.origin = outer

        super().add_done_callback(run)

    def then(self, function: Callable[[Any], Any]) -> "Future":
        chained = Future(self._origin, self._placeholder)
        self.add_done_callback(lambda done: chained.settle(lambda: function(done)))
        chained.hold_backward_pass()
        return chained


def _raising(error: Exception) -> Callable[[object], None]:
    def unwrap(value: object) -> None:
        raise error

    return unwrap


# Every task gets a thread at once, since it may block on a later one. `concurrent.futures` would join its
# threads at exit, before the engine has stopped and ended their waits.
_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_changed = threading.Condition()
_threads = 0
_unfinished = 0


def in_background(task: Callable[[], None]) -> None:
    global _threads, _unfinished
    with _changed:
        _unfinished += 1
        if _unfinished > _threads:
            threading.Thread(target=_serve, name="roundel-future", daemon=True).start()
            _threads += 1
    _tasks.put(task)


def wait_until_idle() -> None:
    with _changed:
        _changed.wait_for(lambda: not _unfinished, EXIT_TIMEOUT_SECONDS)


def _serve() -> None:
    global _threads, _unfinished
    try:
        while True:
            try:
                _tasks.get()()
            finally:
                with _changed:
                    _unfinished -= 1
                    _changed.notify_all()
    finally:
        with _changed:
            _threads -= 1
