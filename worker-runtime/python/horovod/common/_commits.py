"""The last commit, as the script's thread and the checkpoint thread share it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from horovod.common._odometer import Reading, odometer


class _LastCommit:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.number = 0
        self.reading = Reading()
        # An exception cut the commit short, so it is part old and part new.
        self.is_torn = False
        # Why no further commit can be saved in a checkpoint.
        self.failure: Exception | None = None
        self._depth = 0

    @contextmanager
    def replaced(self) -> Iterator[None]:
        """A subclass saves within its parent's save, and only the outermost one ends the commit."""
        with self.lock:
            self.is_torn = True
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
            if not self._depth:
                self.number, self.reading, self.is_torn = self.number + 1, odometer.read(), False


last_commit = _LastCommit()
