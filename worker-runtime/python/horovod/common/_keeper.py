"""Saves a state's commits in the background, and resumes from them."""

import os
import re
import sys
import threading
import time
from typing import NamedTuple

from horovod._roundel import Session, Store
from horovod.common import _checkpoint_file
from horovod.common._basics import current_session, size
from horovod.common._checkpoint_file import Checkpoint
from horovod.common._commits import last_commit
from horovod.common._odometer import Reading, odometer
from horovod.common.elastic import State

_POLL_SECONDS = 0.1
_LEAST_SECONDS_BETWEEN_SAVES = 1
_RETRY_SAVE_SECONDS = 30
_RETRY_RESUME_SECONDS = 5
_LONGEST_PROBLEM = 1000


class Settings(NamedTuple):
    location: str
    run: str
    interval: int
    keep: int
    resume_from: str

    @classmethod
    def from_environment(cls) -> "Settings | None":
        location, run = _text("ROUNDEL_CHECKPOINT"), _text("ROUNDEL_RUN_ID") or "local"
        if not location:
            return None
        if not re.fullmatch(r"\w[\w.-]*", run, re.ASCII):
            raise ValueError(f"ROUNDEL_RUN_ID may hold only letters, digits, '.', '_' and '-', not {run!r}.")
        interval, keep = _count("ROUNDEL_CHECKPOINT_INTERVAL", 300), _count("ROUNDEL_CHECKPOINT_KEEP", 3)
        return cls(location, run, interval, keep, _text("ROUNDEL_RESUME_FROM"))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _count(variable: str, default: int) -> int:
    text = _text(variable) or str(default)
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{variable} must be a whole number above 0, not {text!r}.")
    return int(text)


def _say(message: str) -> None:
    sys.stderr.write(f"roundel: {message}\n")


def complain(session: Session, problem: str) -> None:
    if session.keeps_checkpoints():
        _say(problem)
        session.report_store(problem[:_LONGEST_PROBLEM])


class Keeper:
    """Every rank has one, and that of the current rank 0 does the work."""

    def __init__(self, state: State, settings: Settings) -> None:
        self.state = state
        self._settings = settings
        self._session = current_session()
        self._ranks = size()
        self._has_resumed = False
        self._saved_number = -1
        self._problem: str | None = None
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def resume(self) -> int | None:
        """Load the state from the furthest checkpoint, and return how many ranks saved it."""
        if self._has_resumed:
            return None
        self._has_resumed = True
        checkpoint, damage = self._await_checkpoint()
        if checkpoint is None and not damage and self._session.is_checkpointed():
            damage = [f"The job's checkpoints are no longer in {self._settings.location}."]
        for line in damage:
            _say(line)
        step = checkpoint.reading.step if checkpoint else None
        self._session.report_resumed(step, " ".join(damage)[:_LONGEST_PROBLEM] or None)
        try:
            Store(self._settings.location).check_access(self._settings.run)
            self._report(None)
        except OSError as error:
            self._report(f"Cannot save checkpoints in {self._settings.location}: {error}")
        if checkpoint is None:
            return None
        self.state.import_commit(checkpoint.values)
        odometer.start_from(checkpoint.reading)
        self.state._commit_locally()
        _say(f"resumed from the checkpoint of step {step}")
        return checkpoint.ranks

    def _await_checkpoint(self) -> tuple[Checkpoint | None, list[str]]:
        """If there is work to resume, wait for the store. Starting afresh would lose that work."""
        location, run, _, _, resume_from = self._settings
        exists = self._session.is_checkpointed() or bool(resume_from)
        while True:
            try:
                store = Store(location)
                steps = [step for step, _ in store.steps(run)]
                exists = exists or bool(steps)
                checkpoint, damage = _checkpoint_file.read_furthest(store, run, steps, self.state._codec)
                return (
                    self._inherit(store, damage) if resume_from and not checkpoint else (checkpoint, damage)
                )
            except OSError as error:
                if not exists:
                    return None, []
                self._report(f"Waiting to resume, because {location} cannot be read: {error}")
                time.sleep(_RETRY_RESUME_SECONDS)

    def _inherit(self, store: Store, damage: list[str]) -> tuple[Checkpoint, list[str]]:
        """Of the runs whose id is `resume_from` or goes on from it after a dot, take the last to save."""
        location, own, _, _, name = self._settings
        runs = {
            run: store.steps(run) for run in store.runs() if run != own and f"{run}.".startswith(f"{name}.")
        }
        run = max(runs, key=lambda run: max((written for _, written in runs[run]), default=0), default=own)
        steps = [step for step, _ in runs.get(run, [])]
        checkpoint, more_damage = _checkpoint_file.read_furthest(store, run, steps, self.state._codec)
        if checkpoint is None:
            raise RuntimeError(
                " ".join([f"{location} has no checkpoint of {name} to resume from.", *more_damage])
            )
        # The other job's time is not this one's goodput.
        return checkpoint._replace(reading=Reading(checkpoint.reading.step)), damage + more_damage

    def start(self) -> None:
        """Call this once the state is synced and committed."""
        self._has_resumed, self._session, self._ranks = True, current_session(), size()
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(target=self._save_when_due, name="roundel-keeper", daemon=True)
            self._thread.start()
            self._session.report_dismissible(True)

    def stop(self) -> None:
        """Save the last commit before returning."""
        if self._thread is not None:
            self._stopping.set()
            self._thread.join()
            self._thread = None
            if self._session.keeps_checkpoints():
                self._save()
            self._session.report_dismissible(False)

    def _save_when_due(self) -> None:
        interval = self._settings.interval
        due, pause = time.monotonic() + interval, _POLL_SECONDS
        while not self._stopping.wait(pause):
            now, pause = time.monotonic(), _POLL_SECONDS
            is_due = self._session.must_save_at_once() or (now >= due and self._session.keeps_checkpoints())
            if is_due and last_commit.number != self._saved_number:
                due = now + (interval if self._save() else min(interval, _RETRY_SAVE_SECONDS))
                pause = _LEAST_SECONDS_BETWEEN_SAVES

    def _save(self) -> bool:
        location, run, _, keep, _ = self._settings
        try:
            with last_commit.lock:
                number, reading = last_commit.number, last_commit.reading
                if last_commit.is_torn or number == self._saved_number:
                    return True
                checkpoint = Checkpoint(self.state.export_commit(), reading, self._ranks)
            store = Store(location)
            _checkpoint_file.write(store, run, checkpoint, self.state._codec)
            self._saved_number, self._problem = number, None
            self._session.report_saved(reading.step)
            store.prune(run, reading.step, keep)
        # Whatever goes wrong, be it the disk or a value that will not pickle, training goes on.
        except Exception as error:
            self._report(f"Cannot save checkpoints in {location}: {error}")
            return False
        return True

    def _report(self, problem: str | None) -> None:
        if problem is None:
            self._session.report_store(None)
        elif problem != self._problem:
            complain(self._session, problem)
        self._problem = problem
