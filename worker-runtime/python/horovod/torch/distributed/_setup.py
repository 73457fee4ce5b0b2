"""Connects the back end to `init_process_group`, to changes of membership, and to the end of the process."""

import atexit
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
from horovod.common import _basics
from horovod.torch.distributed import _departure, _elastic, _futures, _work
from horovod.torch.distributed._group import BACKEND, Group, World
from horovod.torch.distributed._store import LazyStore
from torch.distributed import distributed_c10d

MIN_PYTORCH = "2.13"

_pytorch_rendezvous: Callable[..., Iterator[Any]] = vars(distributed_c10d)["rendezvous"]
# C++ holds no reference to a store's Python half.
_stores: list[LazyStore] = []


def register() -> None:
    torch.distributed.Backend.register_backend(BACKEND, _create_world, devices=["cpu", "cuda"])
    # A back end is asked only after the rendezvous, which waits for all ranks at a store in rank 0.
    vars(distributed_c10d).update(rendezvous=_rendezvous)
    # This runs just before `hvd.shutdown`, which was registered earlier.
    atexit.register(_exit)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
    """PyTorch's own, unless the `init_process_group` that calls it was asked for this back end."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in frames if frame.f_code.co_name == "init_process_group"), None)
    if caller is None or BACKEND not in str(caller.f_locals.get("backend")):
        return _pytorch_rendezvous(url, rank, world_size, **options)
    _join(rank, world_size, url)
    store = LazyStore(lambda: next(_pytorch_rendezvous(url, _basics.rank(), _basics.size(), **options))[0])
    _stores.append(store)
    return iter([(store, _basics.rank(), _basics.size())])


def _join(rank: int, size: int, url: str = "") -> None:
    """`hvd.init()`. The arguments of `init_process_group` stand in for variables that no launcher has set."""
    if torch.__version__ < f"{MIN_PYTORCH}.dev0":
        raise RuntimeError(
            f'The back end "{BACKEND}" needs PyTorch {MIN_PYTORCH} or later, not {torch.__version__}.'
        )
    given: dict[str, object] = {"RANK": rank, "WORLD_SIZE": size} if rank >= 0 and size > 0 else {}
    if (address := urlparse(url)).scheme == "tcp":
        given |= {"MASTER_ADDR": address.hostname, "MASTER_PORT": address.port}
    lent = {name: str(value) for name, value in given.items() if name not in os.environ}
    os.environ.update(lent)
    try:
        _basics.init()
    finally:
        for name in lent:
            del os.environ[name]
    # In an elastic job the variables, from which a script takes these, go out of date.
    if not _basics.is_elastic() and (rank not in (-1, _basics.rank()) or size not in (-1, _basics.size())):
        raise ValueError(
            f"init_process_group was given rank={rank} and world_size={size}, but this process was started "
            f"as rank {_basics.rank()} of {_basics.size()}. Leave both out."
        )


def _create_world(store: object, rank: int, size: int, timeout: timedelta) -> Group:
    if torch.distributed.is_initialized():
        raise ValueError(f'Only init_process_group("{BACKEND}") has groups on the back end "{BACKEND}".')
    _join(rank, size)
    _hide_from_compiler(Group, World, _work.Work, _work.Coalesced, _futures.Future)
    _departure.arrive()
    _elastic.watch_training()
    return World(timeout)


def _hide_from_compiler(*classes: type) -> None:
    """Under `torch.compile`, PyTorch's C++ calls these methods, and the compiler would trace them.

    Unlike a wrapper, this adds nothing to a call.
    """
    frames = torch._C._dynamo.eval_frame
    skip_with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kind in classes:
        for method in filter(inspect.isfunction, vars(kind).values()):
            frames.set_code_exec_strategy(method.__code__, skip_with_callees)


def _exit() -> None:
    if _departure.has_arrived():
        try:
            _departure.wait_for_others()
        finally:
            _basics.shutdown()
            _futures.wait_until_idle()
