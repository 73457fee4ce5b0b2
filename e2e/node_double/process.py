"""A command that launch.py runs."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

from node_double import launch

STDOUT, STDERR = 1, 2

Listener = Callable[[int, bytes], Awaitable[None]]


@dataclass
class Launched:
    launcher: Process
    pid: int | None
    failure: str

    @classmethod
    async def start(cls, plan: launch.Plan, has_input: bool = False) -> "Launched":
        ours, theirs = os.pipe()
        with os.fdopen(ours) as report:
            with os.fdopen(theirs, "w"), TemporaryFile("w+", dir=".") as plan_file:
                json.dump(plan, plan_file)
                plan_file.seek(0)
                launcher = await asyncio.create_subprocess_exec(
                    *(
                        sys.executable,
                        "-I",
                        "-S",
                        "-Xutf8",
                        launch.__file__,
                        str(theirs),
                        str(plan_file.fileno()),
                    ),
                    env={},
                    stdin=PIPE if has_input else DEVNULL,
                    stdout=PIPE,
                    stderr=PIPE,
                    pass_fds=[theirs, plan_file.fileno()],
                )
            pid, _, failure = (await asyncio.to_thread(report.read)).partition("\n")
        return cls(launcher, int(pid), failure) if pid else cls(launcher, None, "cannot enter the container")

    def send(self, number: signal.Signals) -> None:
        if self.pid and self.launcher.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def finish(self, listener: Listener) -> int:
        """Pass on all output, each stream ending with an empty piece, and return the exit code."""

        async def relay(number: int, stream: asyncio.StreamReader | None) -> None:
            while stream and (piece := await stream.read(1 << 16)):
                await listener(number, piece)
            await listener(number, b"")

        await asyncio.gather(relay(STDOUT, self.launcher.stdout), relay(STDERR, self.launcher.stderr))
        return await self.launcher.wait()
