"""Finds the other ranks. Under another launcher, that means carrying rank 0's invitation to them."""

import functools
import json
import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from numbers import Integral
from typing import Any, NamedTuple

from horovod import _roundel
from horovod.common._environment import flag
from horovod.common.exceptions import HorovodInternalError
from horovod.runner import _environment, _mpi, _mpi4py_guard
from horovod.runner._environment import Launch, Launcher
from horovod.runner._user_key import KEY_ADVICE, user_key

# Under the ports that Linux hands out by itself, and Kubernetes' node ports.
_PORTS = range(20000, 30000)
_PORTS_TRIED = 4
_REMINDER_SECONDS = 60

_Invitation = tuple[list[str], list[int], str]


class _Courier(NamedTuple):
    """How an invitation travels."""

    ports: list[int]
    secret: str
    send: Callable[[list[str], list[int]], object]
    receive: Callable[[], _Invitation | None]
    # For a rank that does not find rank 0.
    advice: str = ""


class Entry(NamedTuple):
    place: _roundel.Bootstrapped | None
    """None if an agent has this process's seat, or it is alone."""
    ranks: list[int]
    """The launcher's ranks that take part, in the new order. It is empty if all do."""


def enter(comm: object) -> Entry:
    launch = _environment.current()
    _mpi4py_guard.check(launch)
    if unused := _environment.unused_slurm_tasks(launch):
        _mpi.say(0, f"runs alone, in a Slurm job of {unused + 1} tasks. To use them all, start it with srun.")
    if _mpi.is_communicator(comm):
        return _enter_communicator(launch, comm)
    if launch.is_mpi and (launch.size > 1 or _mpi.is_installed()):
        _mpi.start(launch)
    ranks = _chosen(launch, comm)
    members = ranks or list(range(launch.size))
    if launch.launcher is Launcher.AGENT:
        return Entry(None, ranks)
    who = members.index(launch.rank), len(members), launch.one_machine or len(members) == 1
    if len(members) == 1:
        courier = _by_broadcast(0, str)
    elif launch.is_mpi:
        share = functools.partial(_roundel.mpi_share, launch.launcher is Launcher.OPEN_MPI, members)
        courier = _by_broadcast(launch.rank, share)
    elif launch.launcher is Launcher.TORCH and flag("TORCHELASTIC_USE_AGENT_STORE"):
        courier = _by_store(members)
    else:
        courier = _by_agreement(launch, members)
    return Entry(_meet(who, courier), ranks)


def _enter_communicator(launch: Launch, comm: Any) -> Entry:
    ranks = _mpi.world_ranks(comm)
    if not ranks:
        raise ValueError("comm is MPI.COMM_NULL. Call hvd.init() only on the ranks that take part.")
    _mpi.adopt_mpi4py()
    who = comm.Get_rank(), len(ranks), len(ranks) == 1 or (launch.one_machine and launch.size > 1)
    return Entry(_meet(who, _by_broadcast(launch.rank, comm.bcast)), ranks)


def _chosen(launch: Launch, comm: object) -> list[int]:
    if comm is None:
        return []
    given = list(comm) if isinstance(comm, Iterable) else [None]
    ranks = [int(rank) for rank in given if isinstance(rank, Integral)]
    if len(ranks) < len(given):
        raise ValueError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.")
    if ranks in ([], list(range(launch.size))):
        return []
    if len(set(ranks)) < len(ranks) or not all(0 <= rank < launch.size for rank in ranks):
        raise ValueError(f"comm must name distinct ranks from 0 to {launch.size - 1}, not {ranks}.")
    if launch.rank not in ranks:
        raise ValueError(f"Rank {launch.rank} is not in comm={ranks}. Give each rank a list that holds it.")
    if launch.launcher is Launcher.AGENT and flag("HOROVOD_ELASTIC"):
        raise ValueError("An elastic job takes no comm, because its ranks change.")
    return ranks


def _by_broadcast(rank: int, broadcast: Callable[[str], str]) -> _Courier:
    secret = secrets.token_hex()

    def share(message: str) -> str:
        with _mpi.watched(rank):
            return broadcast(message)

    receive = functools.cache(lambda: tuple(json.loads(share(""))))
    return _Courier([0], secret, lambda *where: share(json.dumps([*where, secret])), receive)


def _by_store(members: list[int]) -> _Courier:
    """The store outlives restarts, so an invitation in it may be stale. Each try reads it anew."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address = _environment.required("MASTER_ADDR"), _environment.number("MASTER_PORT")
    store = TCPStore(*address, is_master=False, timeout=timedelta(seconds=_environment.start_timeout()))
    key, drawn = f"roundel/{zlib.crc32(str(members).encode())}/{members[0]}", secrets.token_hex()
    # Whoever can reach the store can read it, so the user's key stays out.
    own = os.environ.get("HOROVOD_SECRET_KEY", "")

    def receive() -> _Invitation | None:
        if not store.check([key]):
            return None
        hosts, ports, theirs = json.loads(store.get(key))
        return hosts, ports, theirs + own

    return _Courier([0], drawn + own, lambda *where: store.set(key, json.dumps([*where, drawn])), receive)


def _by_agreement(launch: Launch, members: list[int]) -> _Courier:
    """With no channel, each rank works the invitation out from what the launcher tells all of them."""
    if members[0] != 0:
        raise ValueError("This launcher tells only where its rank 0 is, so comm must begin with 0.")
    if launch.launcher is Launcher.SLURM:
        host = _environment.first_node(_environment.required("SLURM_STEP_NODELIST"))
        job = f"{_environment.required('SLURM_JOB_ID')}.{_environment.number('SLURM_STEP_ID', 0)}"
    else:
        # MASTER_PORT itself is left to torch.distributed.
        host, job = _environment.required("MASTER_ADDR"), _environment.required("MASTER_PORT")
    ports = [_PORTS[zlib.crc32(f"{index} {job}".encode()) % len(_PORTS)] for index in range(_PORTS_TRIED)]
    # On a shared cluster anybody can see a job's id, and ranks trust each other.
    own = os.environ.get("HOROVOD_SECRET_KEY") or (user_key() if launch.launcher is Launcher.SLURM else "")
    secret = f"{host} {job} {members} {own}"
    advice = f" {KEY_ADVICE}" if launch.launcher is Launcher.SLURM else ""
    hosts = ["127.0.0.1" if launch.one_machine else host]
    # A node's name need not resolve. A batch script's srun runs on the first node, and tells its address.
    if launch.launcher is Launcher.SLURM and not launch.one_machine:
        hosts += os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "").split()
    return _Courier(ports, secret, lambda *_: None, lambda: (hosts, ports, secret), advice)


def _meet(who: tuple[int, int, bool], courier: _Courier) -> _roundel.Bootstrapped:
    seconds = _environment.start_timeout()
    if who[0] == 0:
        return _roundel.hold_meeting(who, (courier.ports, courier.secret), courier.send, seconds)
    started, reminders = time.monotonic(), 0
    while True:
        problem = "it has not called hvd.init()"
        try:
            if invitation := courier.receive():
                return _roundel.attend_meeting(who, invitation)
        except ConnectionError as error:
            problem = f"it has not called hvd.init(), or cannot be reached ({error})"
        waited = time.monotonic() - started
        if waited > seconds:
            raise HorovodInternalError(
                f"Rank 0 was not found within {seconds} s (HOROVOD_START_TIMEOUT): {problem}.{courier.advice}"
            )
        if waited > (reminders + 1) * _REMINDER_SECONDS:
            reminders += 1
            _mpi.say(who[0], f"is still waiting for rank 0: {problem}.{courier.advice}")
        time.sleep(min(0.01 + waited / 10, 1))
