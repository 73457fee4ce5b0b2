"""The `horovodrun` command."""

import signal
import sys

from horovod import _roundel


def run_commandline() -> None:
    # The launcher passes Ctrl-C on itself. Python's handler would add a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_roundel.horovodrun(["horovodrun", *sys.argv[1:]]))


if __name__ == "__main__":
    run_commandline()
