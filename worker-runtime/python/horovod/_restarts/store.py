"""Keeps the store of `torch.distributed` in a process of its own, so that it outlives rank 0.

That process runs the script's own release of PyTorch, and ends with the attempt. A command may run
several scripts in turn, which then share it.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from horovod._restarts.imports import watcher

_CLIENTS_ONLY = "TORCHELASTIC_USE_AGENT_STORE"
_SERVER = """
import os, sys
from torch.distributed import TCPStore
store = TCPStore(sys.argv[1], int(sys.argv[2]), is_master=True, wait_for_workers=False)
print(flush=True)
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
os.read(0, 1)
os._exit(0)
"""
# A trainer's ranks restart together, and a second import of PyTorch would double the time for that.
_TRAINERS = "transformers.trainer", "lightning.pytorch", "pytorch_lightning"

_server: "subprocess.Popen[bytes] | None" = None
_is_in_use = False


def connect(stock: Callable[..., Any], hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of PyTorch's function that makes a store for `env://` and `tcp://`."""
    global _is_in_use
    is_jobs_port = str(port) == watcher.first_environment.get("MASTER_PORT")
    is_wanted = _is_in_use or not any(each in sys.modules for each in _TRAINERS)
    if not (is_jobs_port and is_wanted) or _CLIENTS_ONLY in os.environ:
        return stock(hostname, port, rank, *args, **kwargs)
    _is_in_use = True
    if rank == 0 and not _is_listening(hostname, port):
        _start_server(hostname, port)
    os.environ[_CLIENTS_ONLY] = "True"
    try:
        store = stock(hostname, port, rank, *args, **kwargs)
    finally:
        del os.environ[_CLIENTS_ONLY]
    # A later group, or a later script, must not find the keys of this one.
    return sys.modules["torch.distributed"].PrefixStore(str(store.add(f"connections of {rank}", 1)), store)


def _is_listening(hostname: str, port: int) -> bool:
    try:
        socket.create_connection((hostname, port), 5).close()
    except OSError:
        return False
    return True


def _start_server(hostname: str, port: int) -> None:
    global _server
    environment = {name: value for name, value in os.environ.items() if name != "ROUNDEL_SNAPSHOTS"}
    pipe = os.open(os.environ["ROUNDEL_ATTEMPT_PIPE"], os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(pipe, True)
    command = [sys.executable, "-W", "ignore", "-c", _SERVER, hostname, str(port)]
    # With a session of its own it is spared when the agent ends what rank 0 has left.
    _server = subprocess.Popen(
        command, stdin=pipe, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    os.close(pipe)
    assert _server.stdout is not None
    if not _server.stdout.readline():
        raise RuntimeError(f"The store of torch.distributed cannot start on port {port}. Its error is above.")
