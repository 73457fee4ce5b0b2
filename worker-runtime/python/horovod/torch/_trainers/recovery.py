"""Gives every worker the latest snapshot that any has, or the run's checkpoint if that is later."""

import contextlib
from typing import Any, NamedTuple

import torch
from horovod._roundel import ProtectedRun
from horovod.common._basics import local_rank, rank
from horovod.common._objects import allgather_object, broadcast_object
from horovod.torch._trainers.encoding import Encoded, decode
from horovod.torch._trainers.memory import Header, SnapshotMemory
from horovod.torch._trainers.state import RUN, SnapshotState
from horovod.torch.mpi_ops import barrier, broadcast_

_CHUNK_BYTES = 64 << 20


class Recovered(NamedTuple):
    header: Header
    # Its tensors are views of the worker's memory.
    values: dict[str, Any]
    # The last step that any rank is known to have taken.
    reached_step: int


def recover(native: ProtectedRun, state: SnapshotState, memory: SnapshotMemory) -> Recovered | None:
    """A collective."""
    held = allgather_object((memory.header(), memory.reached_step), "protection.held")
    headers: list[Header | None] = [header for header, _ in held]
    if rank() == 0:
        steps = (header.step for header in headers if header)
        if (milliseconds := native.resume(max(steps, default=None))) is not None:
            _write_imported(state, memory, milliseconds)
    headers[0] = broadcast_object(memory.header(), 0, "protection.imported")
    if (latest := max(filter(None, headers), default=None)) is None:
        return None
    if any(header != latest for header in headers):
        _share(memory, latest, headers.index(latest), is_needed=headers[rank()] != latest)
    return Recovered(latest, decode(memory.read()), max(step for _, step in held))


def _write_imported(state: SnapshotState, memory: SnapshotMemory, milliseconds: int) -> None:
    values, state.imported = state.imported, None
    assert values is not None
    encoded = Encoded(values)
    header = Header(values[RUN]["step"], values[RUN]["is_final"], milliseconds, encoded.length)
    with memory.writing(header) as target:
        encoded.write(target)


def _share(memory: SnapshotMemory, header: Header, holder: int, is_needed: bool) -> None:
    with contextlib.ExitStack() as stack:
        data = None
        if rank() == holder:
            data = memory.read()
        elif is_needed and local_rank() == 0:
            data = stack.enter_context(memory.writing(header))
        unwanted = memoryview(bytearray(min(_CHUNK_BYTES, header.length) if data is None else 0))
        for start in range(0, header.length, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, header.length - start)
            chunk = unwanted[:length] if data is None else data[start : start + length]
            broadcast_(torch.frombuffer(chunk, dtype=torch.uint8), holder, "protection.snapshot")
    # A worker's other ranks read what its first has written.
    barrier()
