"""Saves a state's commits in the background, and once more at the end."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from horovod._roundel import Store
from horovod.common import _checkpoint_file
from horovod.common._basics import current_session, size
from horovod.common._checkpoint_file import Checkpoint
from horovod.common._checkpoints.lease import RENEWAL_SECONDS, Lease, RunInUseError
from horovod.common._checkpoints.reporter import MAX_REPORT_LENGTH, Reporter, say
from horovod.common._checkpoints.resume import (
    LostWorkError,
    Start,
    earlier_run,
    find_start,
    require_all_saved,
    require_same_names,
)
from horovod.common._checkpoints.settings import Settings
from horovod.common._commits import last_commit
from horovod.common._odometer import odometer
from horovod.common.elastic import State

_POLL_SECONDS = 0.1
_MIN_SECONDS_BETWEEN_SAVES = 1
_RETRY_SAVE_SECONDS = 30
# For a start or an end that waits for the store.
_RETRY_WAIT_SECONDS = 5


class _NotFiniteError(FloatingPointError):
    pass


class Keeper:
    """Every rank has one, and that of the current rank 0 does the work."""

    def __init__(self, state: State, settings: Settings) -> None:
        self.state = state
        self._settings = settings
        # It is opened once, so that the script's later changes of its variables do not move it.
        self._store = Store(settings.location)
        self._reporter = Reporter(current_session())
        self._lease: Lease | None = None
        self._ranks = size()
        self._saved_number = -1
        self._saving = threading.Lock()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        state._commit_locally()
        with self._exported() as values:
            self._require_picklable(values)
            # As the script has built them, since a state that is synced later may be spoilt already.
            self._never_finite = set(state._non_finite_weights(values))

    @property
    def _is_writer(self) -> bool:
        return self._reporter.session.keeps_checkpoints()

    def resume(self, launch: int) -> int | None:
        """On rank 0: load the state from the furthest checkpoint, and return how many ranks saved it."""
        if self._lease is not None:
            return None
        checkpoint, damage = self._await_start(self._lease_for(launch))
        for line in damage:
            say(line)
        step = checkpoint.reading.step if checkpoint else None
        self._reporter.session.report_resumed(step, " ".join(damage)[:MAX_REPORT_LENGTH] or None)
        self._reporter.usable()
        if checkpoint is None:
            say(f"checkpoints go to {self._settings.folder}")
            if earlier := earlier_run(self._store, self._settings):
                say(earlier)
                self._reporter.session.report_earlier_run(earlier[:MAX_REPORT_LENGTH])
            return None
        with self._exported() as own:
            require_same_names(checkpoint.values, own, self.state)
        self.state.import_commit(checkpoint.values)
        odometer.start_from(checkpoint.reading)
        self.state._commit_locally()
        if (
            self._settings.job_uid
            and not self._settings.resume_from
            and self._reporter.session.saved_step() is None
        ):
            # An earlier job has saved this named run, and the operator must not let it start afresh either.
            self._reporter.saved(checkpoint.reading.step)
        say(f"resumed from the checkpoint of step {step}")
        return checkpoint.ranks

    def _lease_for(self, launch: int) -> Lease:
        self._lease = self._lease or Lease(
            self._store, self._settings.run, self._settings.job_uid or str(launch)
        )
        return self._lease

    def _await_start(self, lease: Lease) -> Start:
        """Training without the store, or from less than was saved, would lose work."""
        settings, saved_step = self._settings, self._reporter.session.saved_step()
        while True:
            try:
                # First, so that no folder is made in the place of one that has been moved away.
                require_all_saved(self._store, settings, saved_step)
                lease.acquire()
                self._store.check_access(settings.run)
                return find_start(self._store, settings, saved_step, self.state._codec)
            except OSError as error:
                self._reporter.problem(
                    f"Waiting to start, because {settings.location} cannot be used: {error}"
                )
            except LostWorkError as error:
                self._reporter.problem(f"Waiting to resume, because {error}")
            except RunInUseError as error:
                # The job that this one replaces may still be saving.
                if not settings.job_uid:
                    raise
                self._reporter.problem(f"Waiting to start. {error}")
            time.sleep(_RETRY_WAIT_SECONDS)

    def start(self, launch: int) -> None:
        """Call this once the state is synced and committed. All ranks pass the same `launch`."""
        self._reporter.session, self._ranks = current_session(), size()
        lease = self._lease_for(launch)
        if not self._threads:
            self._stopping.clear()
            self._start_thread("roundel-keeper", self._save_when_due)
            self._start_thread("roundel-lease", lambda: self._renew_while_writer(lease))
            self._reporter.session.report_dismissible(True)

    def _require_picklable(self, values: dict[str, Any]) -> None:
        try:
            _checkpoint_file.outline(values, self.state._codec)
        except Exception as error:
            raise ValueError(f"The state cannot be saved in a checkpoint: {error}") from error

    def _start_thread(self, name: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._reporter.problem(f"Cannot save checkpoints: {error}")
                last_commit.failure = error

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()

    def stop(self, may_wait: bool) -> None:
        """Save the last commit before returning, however long the store is down if it `may_wait`."""
        try:
            if self._threads:
                self._finish(may_wait)
        finally:
            self._stopping.set()
            while self._threads:
                self._threads.pop().join()
            if self._lease is not None and self._is_writer:
                self._lease.release()
            self._reporter.session.report_dismissible(False)

    def _finish(self, may_wait: bool) -> None:
        with self._saving:
            while self._is_writer and not self._try_to_save() and may_wait:
                time.sleep(_RETRY_WAIT_SECONDS)

    def _renew_while_writer(self, lease: Lease) -> None:
        while not self._stopping.wait(RENEWAL_SECONDS):
            # The next save reports a store that is down.
            with contextlib.suppress(OSError):
                if self._is_writer:
                    lease.renew()

    def _save_when_due(self) -> None:
        interval = self._settings.interval
        due, pause = time.monotonic() + interval, _POLL_SECONDS
        while not self._stopping.wait(pause):
            now, pause = time.monotonic(), _POLL_SECONDS
            is_due = self._reporter.session.must_save_at_once() or (now >= due and self._is_writer)
            if is_due and last_commit.number != self._saved_number:
                due, pause = now + min(interval, _RETRY_SAVE_SECONDS), _MIN_SECONDS_BETWEEN_SAVES
                # A script may yet bring its weights back by itself.
                with self._saving, contextlib.suppress(_NotFiniteError):
                    if self._try_to_save():
                        due = now + interval

    @contextlib.contextmanager
    def _exported(self) -> Iterator[dict[str, Any]]:
        with last_commit.lock:
            values = self.state.export_commit()
        try:
            yield values
        finally:
            with last_commit.lock:
                self.state._end_export()

    def _try_to_save(self) -> bool:
        """Returns False if the store is to blame, so that another try may work."""
        with contextlib.ExitStack() as stack:
            with last_commit.lock:
                number, reading = last_commit.number, last_commit.reading
                if last_commit.is_torn or number == self._saved_number:
                    return True
                checkpoint = Checkpoint(stack.enter_context(self._exported()), reading, self._ranks)
            self._require_finite(checkpoint)
            try:
                self._write(checkpoint)
            except OSError as error:
                self._reporter.problem(f"Cannot save checkpoints in {self._settings.location}: {error}")
                return False
        self._saved_number = number
        self._reporter.saved(reading.step)
        try:
            self._store.prune(self._settings.run, reading.step, self._settings.keep)
        except OSError as error:
            say(f"Cannot remove old checkpoints from {self._settings.folder}: {error}")
        return True

    def _write(self, checkpoint: Checkpoint) -> None:
        if self._lease is not None:
            self._lease.renew()
        _checkpoint_file.write(self._store, self._settings.run, checkpoint, self.state._codec)

    def _require_finite(self, checkpoint: Checkpoint) -> None:
        spoilt = self.state._non_finite_weights(checkpoint.values)
        if name := next((each for each in spoilt if each not in self._never_finite), None):
            problem = (
                f'"{name}" is no longer finite, so this state is not saved. The last finite checkpoint stays.'
            )
            self._reporter.problem(problem)
            raise _NotFiniteError(problem)
