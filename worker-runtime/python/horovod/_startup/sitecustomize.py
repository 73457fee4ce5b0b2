"""Python runs this at its start in a job that protects trainers, whose agent has put this folder on the path.

It must load in any release of Python, since the command may start other programs than the script.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_module(own_folder: str) -> None:
    """The image may have a `sitecustomize` of its own."""
    others = [each for each in sys.path if each != own_folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start(packages: str) -> None:
    # The script's Python may lack the package, and must gain no other from that folder.
    sys.path.insert(0, packages)
    try:
        from horovod._restarts import startup
    finally:
        del sys.path[0]
    startup.run()


_folder = __file__.rpartition("/")[0]
_run_hidden_module(_folder)
if sys.hexversion >= 0x030A_0000 and "ROUNDEL_SNAPSHOTS" in os.environ:
    _start(_folder.rsplit("/", 2)[0])
