"""Times this rank's own work, on the device that does it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """It starts when it is made. The host runs ahead of a GPU, so there it uses events, and never waits."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        # Starts and stops in turn, in one list or the other.
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self._is_stopped = False
        self._toggle()

    def stop(self) -> None:
        """Stop it for good."""
        self._toggle()
        self._is_stopped = True

    def _toggle(self) -> None:
        if self._is_stopped:
            return
        if self._gpu is None:
            self._times.append(time.perf_counter())
        else:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._gpu))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._toggle()
        try:
            yield
        finally:
            self._toggle()

    def seconds(self) -> float | None:
        """How long it ran before it was stopped, or None until the GPU has come that far."""
        if not all(event.query() for event in self._events):
            return None
        times = self._times or [self._events[0].elapsed_time(event) / 1000 for event in self._events]
        return sum(stop - start for start, stop in zip(times[::2], times[1::2], strict=True))
