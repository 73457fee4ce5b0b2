"""The `horovodrun` command."""

import os
import signal
import sys
from pathlib import Path

from horovod import _roundel


def python_command(module: str, function: str, python: str = sys.executable) -> list[str]:
    """Calls a function of this very package, although the environment that led to it may be missing."""
    source = (
        "import sys; own = sys.path; sys.path = [sys.argv.pop(1), *filter(None, own)]; import horovod; "
        f"sys.path = list(filter(None, own)); from horovod.runner.{module} import {function}; {function}()"
    )
    return [python, "-c", source, str(Path(__file__).parents[2])]


def run_commandline() -> None:
    # The launcher passes Ctrl-C on itself. Python's handler would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The workers find the hook that protects trainers there.
    os.environ.setdefault("ROUNDEL_PYTHON_PATH", str(Path(__file__).parents[2]))
    code = _roundel.horovodrun(["horovodrun", *sys.argv[1:]], [*python_command("_agent", "main"), "remote"])
    if code is None:
        from horovod.common import _build

        print(_build.report())
    sys.exit(code)


if __name__ == "__main__":
    run_commandline()
