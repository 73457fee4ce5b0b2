"""Both ends of `horovod.run`. The launcher carries the function and the results between them."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from horovod import _roundel
from horovod.common._environment import flag
from horovod.runner.launch import python_command

_LENGTH_BYTES = 8


def launch(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], flags: list[str], python: str
) -> list[Any]:
    import cloudpickle

    if "ROUNDEL_JOB_UID" in os.environ and os.environ.get("HOROVOD_SIZE", "1") != "1":
        raise RuntimeError(
            "This HorovodJob has started its ranks already. Call the function without horovod.run."
        )
    arguments = [*flags, "--", *python_command("_call", "answer", python)]
    if problem := _roundel.check_horovodrun(["horovodrun", *arguments]):
        raise ValueError(problem)
    with tempfile.TemporaryDirectory(prefix="horovod-run-") as name:
        folder = Path(name)
        # A function from a module travels by name, so the processes must find the modules that we do.
        call = sys.path, cloudpickle.dumps((func, args, kwargs))
        (folder / "call").write_bytes(pickle.dumps(call))
        command = [*python_command("launch", "run_commandline"), f"--roundel-call={folder}", *arguments]
        # The launcher ends the job when its input is closed.
        launcher = subprocess.Popen(command, stdin=subprocess.PIPE)
        try:
            code = launcher.wait()
        finally:
            launcher.communicate()
        for verdict, error in [(folder / "invalid", ValueError), (folder / "failed", RuntimeError)]:
            if verdict.exists():
                raise error(verdict.read_text())
        if code != 0:
            raise RuntimeError(f"The launcher of horovod.run ended with exit code {code}.")
        answers = [pickle.loads(file.read_bytes()) for file in folder.glob("result.*")]
    size = max((size for _, size, _ in answers), default=0)
    results = {rank: result for rank, _, result in answers}
    return [results.get(rank) for rank in range(size)]


def answer() -> None:
    import cloudpickle
    from horovod.common import _basics

    launcher = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    with launcher.makefile("rb") as stream:
        folders, call = pickle.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    func, args, kwargs = pickle.loads(call)
    place = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    result = func(*args, **kwargs)
    if flag("HOROVOD_ELASTIC"):
        place = _basics.last_rank_and_size() or place
    message = cloudpickle.dumps((*place, result))
    launcher.sendall(len(message).to_bytes(_LENGTH_BYTES, "little"))
    launcher.sendall(message)
    # It closes the connection once it has kept the result.
    launcher.recv(1)
    launcher.close()
