"""Tells the user and the launcher of trouble with the store."""

import sys
import time

from horovod._roundel import Session

MAX_REPORT_LENGTH = 1000
_REMINDER_SECONDS = 60


def say(message: str) -> None:
    sys.stderr.write(f"roundel: {message}\n")


class Reporter:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._problem: str | None = None
        self._said_at = 0.0

    def problem(self, problem: str) -> None:
        """One that lasts is said again every minute."""
        now = time.monotonic()
        if problem != self._problem or now - self._said_at >= _REMINDER_SECONDS:
            say(problem)
            self.session.report_store(problem[:MAX_REPORT_LENGTH])
            self._problem, self._said_at = problem, now

    def usable(self) -> None:
        self._problem = None
        self.session.report_store(None)

    def saved(self, step: int) -> None:
        self._problem = None
        self.session.report_saved(step)
