"""Each rank's own state as bytes, and the table of all ranks' that every rank keeps.

A value is a few *chunks*, and a commit sends only those that have changed.
"""

import io
import itertools
import pickle
import sys
from typing import Any, NamedTuple

from horovod.common._basics import rank, size
from horovod.common._calls import Request
from horovod.common._frameworks import tensor_bytes
from horovod.common._objects import Pickler, _calls, allgather_among_present
from horovod.common.exceptions import _JoinedError
from horovod.common.process_sets import global_process_set

# Of all ranks together, since each rank holds them all.
MAX_TABLE_BYTES = 32 << 30

Chunks = tuple[bytes, ...]
# One rank's values and generators, by name.
Entry = dict[str, Chunks]
# For each name its new chunks, with None for one that is as it was. A name that is gone has None.
_Changes = dict[str, list[bytes | None] | None]

# A Mersenne Twister changes its key only every 624 words, and its position lies within these ends.
_HEAD_BYTES, _TAIL_BYTES = 24, 40


class Table(NamedTuple):
    """The ranks' entries at one point of training. Nothing changes it, so a checkpoint may read it."""

    # By rank. Those from `size` on are of ranks that the job once had.
    entries: tuple[Entry, ...] = ()
    size: int = 0
    # The generators that were in step on all ranks, when the job last had several.
    in_step: frozenset[str] = frozenset()

    def entry(self, rank: int) -> Entry:
        return self.entries[rank] if rank < len(self.entries) else {}


def split_generator(state: bytes) -> Chunks:
    rest = state[_HEAD_BYTES:]
    return state[:_HEAD_BYTES], rest[:-_TAIL_BYTES], rest[-_TAIL_BYTES:]


class _TensorPickler(Pickler):  # type: ignore[misc]
    """PyTorch's own pickle of a tensor holds its address, its whole storage and the number of its GPU."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        # By the tensor's id. The tensor is kept too, so that no other can take that id.
        self.tensors: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> object:
        if type(value) is not self._tensor or value.layout is not sys.modules["torch"].strided:
            return None
        if value.is_quantized or value.is_nested or value.is_meta:
            return None
        if id(value) in self.tensors:
            return (self.tensors[id(value)][0],)
        self.tensors[id(value)] = len(self.tensors), value
        data = tensor_bytes(value.detach().cpu().resolve_conj().resolve_neg().contiguous())
        dtype, is_trained = str(value.dtype).removeprefix("torch."), value.is_leaf and value.requires_grad
        return len(self.tensors) - 1, pickle.PickleBuffer(data), dtype, tuple(value.shape), is_trained


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, chunks: Chunks, gpu: Any) -> None:
        pickled, self._on_gpu, *buffers = chunks
        super().__init__(io.BytesIO(pickled), buffers=map(bytearray, buffers))
        self._gpu = gpu
        self.tensors: list[Any] = []

    def persistent_load(self, key: Any) -> object:
        index, *description = key
        if description:
            data, dtype_name, shape, is_trained = description
            torch = sys.modules["torch"]
            dtype = getattr(torch, dtype_name)
            # Pickle makes a read-only view of a buffer that was read-only.
            flat = (
                torch.frombuffer(data.obj, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
            )
            goes_to_gpu = self._gpu is not None and self._on_gpu[index] and torch.cuda.is_available()
            tensor = flat.view(shape).to(self._gpu if goes_to_gpu else "cpu")
            self.tensors.append(tensor.requires_grad_(is_trained))
        return self.tensors[index]


def encode(value: Any) -> Chunks:
    """A pickle, a byte for each tensor that says whether it is on a GPU, and the data of each array."""
    buffers: list[pickle.PickleBuffer] = []
    pickler = _TensorPickler(file := io.BytesIO(), buffers)
    pickler.dump(value)
    on_gpu = bytes(not tensor.is_cpu for _, tensor in pickler.tensors.values())
    # A pickler may be in a cycle, which would hold the tensors until the next collection.
    pickler.tensors.clear()
    views = [each.raw() for each in buffers]
    buffers.clear()
    return file.getvalue(), on_gpu, *map(_as_bytes, views)


def _as_bytes(view: memoryview) -> bytes:
    return view.obj if type(view.obj) is bytes and len(view.obj) == len(view) else bytes(view)


def decode(chunks: Chunks, gpu: Any = None) -> Any:
    """A copy of the value. Tensors that were on a GPU go to `gpu`, or with none stay in host memory."""
    return _TensorUnpickler(chunks, gpu).load()


def placement(chunks: Chunks) -> bytes:
    """Which of the value's tensors were on a GPU."""
    return chunks[1]


def with_placement(chunks: Chunks, on_gpu: bytes) -> Chunks:
    # A checkpoint may have stored one tensor as several.
    return chunks[0], on_gpu.ljust(len(chunks[1]), on_gpu[-1:] or b"\0"), *chunks[2:]


def _changes(old: Entry, new: Entry) -> _Changes:
    changes: _Changes = dict.fromkeys(old.keys() - new.keys())
    for name, chunks in new.items():
        if chunks != (before := old.get(name, ())):
            pairs = zip(chunks, itertools.chain(before, itertools.repeat(None)), strict=False)
            changes[name] = [None if chunk == earlier else chunk for chunk, earlier in pairs]
    return changes


def _changed(old: Entry, changes: _Changes) -> Entry:
    new = dict(old)
    for name, chunks in changes.items():
        if chunks is None:
            new.pop(name, None)
        # A rank lacks earlier chunks only if it has never been given this state's table.
        elif None not in chunks or name in old:
            new[name] = tuple(old[name][index] if each is None else each for index, each in enumerate(chunks))
    return new


class Exchange:
    """Tells all ranks of each one's entry. They must all begin with the same table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        # A rank that is in `hvd.join` hears of no change, so it later needs every chunk.
        self._has_everyone_heard = True

    def share(self, own: Entry) -> Table:
        """A collective, of one allgather."""
        if (
            length := sum(len(chunk) for chunks in own.values() for chunk in chunks)
        ) * size() > MAX_TABLE_BYTES:
            raise ValueError(
                f"Rank {rank()} has {length >> 20} MiB of PerRank values, and each of the {size()} ranks "
                f"holds those of all. Together they may take {MAX_TABLE_BYTES >> 30} GiB."
            )
        entries = [*self._table.entries, *[{}] * (size() - len(self._table.entries))]
        if size() > 1:
            changes = _changes(entries[rank()] if self._has_everyone_heard else {}, own)
            for sender, each in self._gather(changes).items():
                entries[sender] = _changed(entries[sender], each)
        entries[rank()] = own
        self._table = Table(tuple(entries), size(), self._table.in_step)
        return self._table

    def _gather(self, changes: _Changes) -> dict[int, _Changes]:
        """The changes of the other ranks that have any."""
        message = bytearray(pickle.dumps(changes, 5) if changes else b"")
        try:
            (received,) = _calls.allgather_with_rows([message], Request("elastic.entries")).run()
        except _JoinedError:
            self._has_everyone_heard = False
            return allgather_among_present(changes, "elastic.entries", global_process_set)
        self._has_everyone_heard = True
        everyone, own = memoryview(received.tensor), rank()
        spans = enumerate(itertools.pairwise(itertools.accumulate(received.rows, initial=0)))
        return {
            sender: pickle.loads(everyone[start:end])
            for sender, (start, end) in spans
            if end > start and sender != own
        }
