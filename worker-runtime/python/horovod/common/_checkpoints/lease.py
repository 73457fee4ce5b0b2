"""Keeps a run to one writer. The writer renews a small file in the run's folder.

No clocks are compared: a lease has lapsed when its file has stayed the same for as long as we watched it.
"""

import contextlib
import secrets
import time

from horovod._roundel import Store

RENEWAL_SECONDS = 4
LEASE_TIMEOUT = 15
_POLL_SECONDS = 1


class RunInUseError(RuntimeError):
    pass


class Lease:
    def __init__(self, store: Store, run: str, holder: str) -> None:
        """All ranks of a job are one `holder`, so a new rank 0 waits for nobody."""
        self._store, self._run, self._holder = store, run, holder

    def _of_another(self) -> str | None:
        text = self._store.read_lease(self._run)
        return None if text is None or text.partition(" ")[0] == self._holder else text

    def _in_use(self) -> RunInUseError:
        return RunInUseError(
            f"Another launch is writing the checkpoints of the run {self._run}. End it, or name another run."
        )

    def acquire(self) -> None:
        """If the last writer was killed, this takes `LEASE_TIMEOUT`."""
        seen, deadline = self._of_another(), time.monotonic() + LEASE_TIMEOUT
        while seen is not None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := self._of_another()) not in (seen, None):
                raise self._in_use()
            seen = now
        self._write()

    def renew(self) -> None:
        if self._of_another() is not None:
            raise self._in_use()
        self._write()

    def release(self) -> None:
        """If the store is down, the lease lapses by itself."""
        with contextlib.suppress(OSError):
            if self._of_another() is None:
                self._store.write_lease(self._run, None)

    def _write(self) -> None:
        self._store.write_lease(self._run, f"{self._holder} {secrets.token_hex(8)}")
