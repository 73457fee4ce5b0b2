"""Starts and stops a timeline from the script."""

import os
from pathlib import Path

from horovod.common import _basics


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record all ranks' collectives into `file_path` on rank 0, as a trace that Perfetto opens.

    Rank 0's call is enough. A timeline that goes to another file ends here.

    Args:
        file_path: Where rank 0 writes the trace.
        mark_cycles: Whether to mark each negotiation cycle in it.
    """
    _basics.rank()  # It raises ValueError before `init`.
    _basics.current_runtime().start_timeline(str(Path(file_path).resolve()), bool(mark_cycles))


def stop_timeline() -> None:
    """End the timeline, if there is one. On rank 0 the file is complete when this returns."""
    _basics.rank()
    _basics.current_runtime().stop_timeline()
