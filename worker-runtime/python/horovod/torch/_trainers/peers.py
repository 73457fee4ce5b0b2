"""Ends a rank quickly once a peer is gone. Its trainer may hang in NCCL, or fail with a misleading error."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch
from horovod._roundel import ProtectedRun
from horovod.common._basics import rank
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.mpi_ops import allreduce_async, poll, synchronize

_POLL_SECONDS = 0.02
# All ranks are asked to stop at about the same time, and answer on a thread that the trainer cannot hold up.
_STOP_ANSWER_SECONDS = 10
# A closed link shows at once. A peer that lives does not answer, unless it has failed too.
_FAILURE_ANSWER_SECONDS = 0.5


def exit_now(code: int) -> NoReturn:
    """No `finally` of the script runs, which might save a half-trained model as its result."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    os._exit(code)


def _roll_call(name: str, seconds: float, is_cancelled: Callable[[], bool] = lambda: False) -> bool:
    """Whether all ranks have made this call in time. It raises if one is gone."""
    handle, deadline = allreduce_async(torch.zeros(1, device="cpu"), name=name), time.monotonic() + seconds
    while not poll(handle):
        if time.monotonic() > deadline or is_cancelled():
            return False
        time.sleep(0.002)
    synchronize(handle)
    return True


class PeerWatch:
    def __init__(self, native: ProtectedRun) -> None:
        self._native, self._ended = native, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="roundel-peers", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._native.is_stop_requested():
            if self._ended.wait(_POLL_SECONDS):
                return
        try:
            are_all_there = _roll_call("protection.stop", _STOP_ANSWER_SECONDS, self._ended.is_set)
        except HorovodInternalError:
            are_all_there = False
        if not (are_all_there or self._ended.is_set()):
            self._exit()

    def end(self) -> None:
        """From now on peers may exit."""
        self._ended.set()
        self._thread.join()

    def exit_if_peer_is_gone(self) -> None:
        """For a trainer that has raised."""
        try:
            _roll_call("protection.failure", _FAILURE_ANSWER_SECONDS)
        except HorovodInternalError:
            self._exit()

    def _exit(self) -> NoReturn:
        self._native.report_lost_peer()
        print(f"roundel: rank {rank()} has lost a peer, and exits to be restarted.", file=sys.stderr)
        exit_now(1)
