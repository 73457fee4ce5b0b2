"""The `horovodrun` command."""

import signal
import sys

from horovod import _roundel
from horovod.common import _build


def run_commandline() -> None:
    if sys.argv[1:2] in (["-cb"], ["--check-build"]):
        print(_build.report())
        return
    # The launcher passes Ctrl-C on itself. Python's handler would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_roundel.horovodrun(["horovodrun", *sys.argv[1:]]))


if __name__ == "__main__":
    run_commandline()
