"""Restarts a script with its heavy imports done.

Once a trainer is protected, its worker keeps a *fork server*: the same command line, which imports those
packages and stops before the script's first line. When Python is next started with that command line, it
has the server fork. The child takes over its streams, variables, folder and process group, and runs the
script from the top. The first process only waits, and ends as the child does.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import zlib
from typing import Any, NoReturn

from horovod._restarts.imports import HEAVY_PACKAGES, watcher

# It makes a process the server, which reads what to import from its input.
_SERVER_VARIABLE = "ROUNDEL_FORK_SERVER"
# These change other packages while those are being imported.
_PATCHING_PACKAGES = "unsloth", "comet_ml", "gevent", "eventlet"
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}

_server: object = None
_is_forked = False


def _address() -> str:
    names = "ROUNDEL_SNAPSHOTS", "PYTHONPATH"
    identity = [sys.executable, sys.orig_argv[1:], [watcher.first_environment.get(name) for name in names]]
    return f"\0roundel-fork-server-{zlib.crc32(repr(identity).encode())}-{os.getsid(0)}"


def _is_own_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def take_over() -> None:
    """Returns in the process that is to run the script."""
    if os.environ.pop(_SERVER_VARIABLE, None):
        del watcher.first_environment[_SERVER_VARIABLE]
        _serve()
        return
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(_address()) == 0 and _is_own_user(connection):
            _delegate(connection)


def start_server() -> None:
    """It imports what this process has. It ends at once if the worker has a server."""
    global _server
    import subprocess

    if _is_forked or any(name in sys.modules for name in _PATCHING_PACKAGES):
        return
    loaded = dict(sys.modules)
    packages = {name: each for name, each in watcher.changed_variables.items() if name in loaded}
    plan = {
        "packages": packages,
        "modules": [name for name in loaded if name.partition(".")[0] in HEAVY_PACKAGES],
        "files": _package_files(),
    }
    _server = server = subprocess.Popen(
        [sys.executable, *sys.orig_argv[1:]],
        env=watcher.first_environment | {_SERVER_VARIABLE: "1"},
        cwd=watcher.first_folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    assert server.stdin is not None
    with contextlib.suppress(BrokenPipeError), server.stdin:
        server.stdin.write(json.dumps(plan).encode())


def _package_files() -> dict[str, str]:
    modules = ((name, each) for name, each in list(sys.modules.items()) if "." not in name)
    files = ((name, getattr(each, "__dict__", {}).get("__file__")) for name, each in modules)
    return {name: file for name, file in files if isinstance(file, str) and "__" not in name}


def _delegate(connection: socket.socket) -> None:
    """Returns only if the server has started nothing, so that this process runs the script itself."""
    request = {
        "environment": dict(os.environ),
        "folder": os.path.realpath("."),
        "group": os.getpgid(0),
        "cores": sorted(os.sched_getaffinity(0)),
    }
    with connection.makefile("rw") as lines:
        try:
            socket.send_fds(connection, [b"."], [0, 1, 2])
            print(json.dumps(request), file=lines, flush=True)
            child = int(lines.readline())
        except (OSError, ValueError):
            return
        _forward_signals(child)
        _end_like(int(lines.readline() or -signal.SIGKILL))


def _forward_signals(child: int) -> None:
    """A wrapper may signal only this process. The agent signals the whole group, and so the child too."""
    import threading

    agent = int(os.environ["ROUNDEL_WORKER_PIPE"].split("/")[2])

    def forward() -> None:
        while received := signal.sigwaitinfo(_FORWARDED):
            if received.si_pid != agent:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, received.si_signo)

    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    threading.Thread(target=forward, daemon=True).start()


def _end_like(exit_code: int) -> NoReturn:
    """A negative code is a signal's number."""
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        signal.raise_signal(-exit_code)
    os._exit(exit_code)


def _serve() -> None:
    """Returns only in a child. Any failure ends the server, since it must never run the script itself."""
    try:
        # The agent ends the group of the process that has started this one.
        os.setpgid(0, 0)
        worker = os.open(os.environ["ROUNDEL_WORKER_PIPE"], os.O_RDONLY | os.O_NONBLOCK)
        listener = socket.socket(socket.AF_UNIX)
        # A process that comes during the imports gains by waiting for them.
        listener.bind(_address())
        listener.listen(256)
        with os.fdopen(0, closefd=False) as file:
            _import_all(json.load(file))
        set_by_imports = dict(os.environ.items() - watcher.first_environment.items())
        connection = _fork_for_a_request(listener, worker)
        listener.close()
        os.close(worker)
        _become_script(connection, set_by_imports)
    except BaseException:
        os._exit(1)


def _import_all(plan: dict[str, Any]) -> None:
    """Each package sees the variables that the script had set before it, such as `HF_HOME`."""
    replaced: dict[str, str | None] = {}

    def set_variables(variables: dict[str, str]) -> None:
        for name, value in variables.items() - os.environ.items():
            replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = value

    # With this, asking for GPUs does not start CUDA, which would not survive a fork.
    set_variables({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    for package, variables in plan["packages"].items():
        if package not in sys.modules:
            set_variables(variables)
            importlib.import_module(package)
    for module in plan["modules"]:
        # Packages make some modules up at run time.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for name, value in replaced.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # The script's own folder is not on the path yet, and may hide an installed package.
    if any(plan["files"].get(name, file) != file for name, file in _package_files().items()):
        raise ImportError("The script imports other files.")
    if (child := os.fork()) == 0:
        os._exit(sys.modules["torch"].cuda._is_in_bad_fork())
    if os.waitpid(child, 0)[1] != 0:
        raise RuntimeError("An import has started CUDA.")
    # A collection would write to every object, and so copy the memory that the children share.
    gc.freeze()


def _fork_for_a_request(listener: socket.socket, worker: int) -> socket.socket:
    """Returns in a child. The server itself ends with its worker."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while worker not in select.select([listener.fileno(), worker], [], [])[0]:
        connection, _ = listener.accept()
        if _is_own_user(connection) and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _become_script(connection: socket.socket, set_by_imports: dict[str, str]) -> None:
    """Returns in a further child. This process stays to report how that ends."""
    global _is_forked
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection, connection.makefile("r") as lines:
        request = json.loads(lines.readline())
        if child := os.fork():
            for stream in streams:
                os.close(stream)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
        os.setpgid(0, request["group"])
        # This fails if the waiting process has been killed meanwhile, and then no script must run.
        connection.sendall(b"%d\n" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cores"])
    os.environ.clear()
    os.environ.update(request["environment"] | set_by_imports)
    watcher.first_environment, _is_forked = request["environment"], True
    _redo_what_imports_did()


def _redo_what_imports_did() -> None:
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    sys.modules["torch"].default_generator.seed()
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
        lightning.rank_zero_only.rank = int(os.environ["RANK"])
