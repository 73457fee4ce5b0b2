"""Finds and reads the samples of a micro-batch, in a map-style data set or a stream of shards."""

import bisect
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from horovod.common._batch_schedule import MicroBatch, Order, derive_seed
from horovod.common._permutation import Permutation

# The shards that one process keeps open. It is half of the usual limit of open files.
MAX_OPEN_SHARDS = 512
# How many lanes take turns to fill one micro-batch of a step, and so how many loader workers can read it.
_MAX_TURNS = 8
# A lane begins with a seek into a shard, which may have to read what it skips. So lanes must be long.
_MIN_SHARDS_PER_LANE = 2
_END = object()

# Seeds the generators that reading may draw from.
Seed = Callable[[int], None]


class Shards(Protocol):
    """A streamed data set."""

    shard_lengths: Sequence[int]

    def read_shard(self, shard: int, start: int, /) -> Iterable[Any]: ...


class IndexedSamples:
    """A data set with `__len__` and `__getitem__`."""

    # A checksum of the shards' lengths.
    shards = 0

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.length = dataset, len(dataset)
        self._shuffled: tuple[tuple[int, int], Permutation] | None = None

    def indices(self, micro_batch: MicroBatch) -> list[int]:
        order, epoch, start, stop = micro_batch
        if not order.shuffle:
            return list(range(start, stop))
        key, shuffled = (order.seed, epoch), self._shuffled
        if shuffled is None or shuffled[0] != key:
            shuffled = self._shuffled = key, Permutation(self.length, derive_seed(*key, "order"))
        return [shuffled[1][place] for place in range(start, stop)]

    def lane(self, micro_batch: MicroBatch) -> int | None:
        """Any reader can read any micro-batch at the same cost."""
        return None

    def read(self, micro_batch: MicroBatch, seed: Seed) -> list[Any]:
        indices = self.indices(micro_batch)
        seed(micro_batch.seed("read"))
        if read_all := getattr(self.dataset, "__getitems__", None):
            samples: list[Any] = read_all(indices)
            return samples
        return [self.dataset[index] for index in indices]

    def close(self) -> None:
        """Nothing is open."""


class _Run(NamedTuple):
    """Samples that follow each other in one lane. `start` counts through the epoch's shards, end to end."""

    lane: int
    start: int
    samples: int


class _Cursor(NamedTuple):
    """An open shard, and the sample that it gives next."""

    shard: int
    offset: int
    samples: Iterator[Any]


class StreamedSamples:
    """A data set of `Shards`.

    An epoch lays its shards end to end, and cuts that into *lanes*. The n-th micro-batch of each step goes
    on in the n-th lane, or in one of a few that take turns. So whoever has that micro-batch reads straight
    through its lanes and no others, while the order does not depend on who that is.
    """

    def __init__(self, dataset: Shards) -> None:
        self.dataset = dataset
        try:
            self._lengths = [operator.index(length) for length in dataset.shard_lengths]
        except TypeError as error:
            raise TypeError(f"shard_lengths must list each shard's number of samples: {error}") from None
        if min(self._lengths, default=0) < 0:
            raise ValueError(f"shard_lengths must not be negative, and has {min(self._lengths)}.")
        self.length = sum(self._lengths)
        self.shards = zlib.crc32(repr(self._lengths).encode())
        self._epoch: tuple[Order, int] | None = None
        # The epoch's shards in its order, and where each begins.
        self._sequence: list[int] = []
        self._starts: list[int] = []
        # By lane, with the one that was used last at the end.
        self._cursors: dict[int, _Cursor] = {}

    def lane(self, micro_batch: MicroBatch) -> int | None:
        """Micro-batches of one lane should go to one reader, which then need not seek."""
        return next(self._runs(micro_batch)).lane

    def read(self, micro_batch: MicroBatch, seed: Seed) -> list[Any]:
        self._enter(micro_batch.order, micro_batch.epoch)
        samples: list[Any] = []
        for lane, start, count in self._runs(micro_batch):
            stop = start + count
            while start < stop:
                index = bisect.bisect_right(self._starts, start) - 1
                cursor = self._seek(lane, self._sequence[index], start - self._starts[index])
                seed(micro_batch.seed(f"read {len(samples)}"))
                taken = min(stop, self._starts[index + 1]) - start
                samples += self._take(cursor, taken)
                self._keep(lane, cursor._replace(offset=cursor.offset + taken))
                start += taken
        return samples

    def close(self) -> None:
        while self._cursors:
            _close(self._cursors.popitem()[1])

    def _runs(self, micro_batch: MicroBatch) -> Iterator[_Run]:
        """There are several only if the batch's sizes have changed within the epoch."""
        order, _, place, stop = micro_batch
        batch, width = order.batch_size, order.micro_batch_size
        per_step = -(-batch // width)
        turns = min(max(len(self._lengths) // (_MIN_SHARDS_PER_LANE * per_step), 1), _MAX_TURNS)
        # In a cycle of steps each lane has one turn. The last cycle may stop short.
        full_cycles, rest = divmod(self.length, turns * batch)
        while place < stop:
            cycle, in_cycle = divmod(place, turns * batch)
            turn, in_step = divmod(in_cycle, batch)
            number, in_micro_batch = divmod(in_step, width)
            before, lane_width = in_cycle - in_micro_batch, min(width, batch - number * width)
            lane_start = full_cycles * before + min(rest, before)
            samples = min(lane_width - in_micro_batch, stop - place)
            yield _Run(turn * per_step + number, lane_start + cycle * lane_width + in_micro_batch, samples)
            place += samples

    def _enter(self, order: Order, epoch: int) -> None:
        if self._epoch == (order, epoch):
            return
        self.close()
        sequence = list(range(len(self._lengths)))
        if order.shuffle:
            permutation = Permutation(len(sequence), derive_seed(order.seed, epoch, "order"))
            sequence = [permutation[place] for place in sequence]
        self._starts = [*itertools.accumulate((self._lengths[shard] for shard in sequence), initial=0)]
        self._sequence, self._epoch = sequence, (order, epoch)

    def _seek(self, lane: int, shard: int, offset: int) -> _Cursor:
        if (cursor := self._cursors.pop(lane, None)) is not None:
            if (cursor.shard, cursor.offset) == (shard, offset):
                return cursor
            _close(cursor)
        # A reader may draw random numbers for what it skips, and does so at its first sample. That one is
        # dropped, so that the others get the numbers that they get in a run that has never had to seek.
        first = max(offset - 1, 0)
        cursor = _Cursor(shard, first, iter(self.dataset.read_shard(shard, first)))
        self._take(cursor, offset - first)
        return cursor._replace(offset=offset)

    def _take(self, cursor: _Cursor, count: int) -> list[Any]:
        samples = list(itertools.islice(cursor.samples, count))
        shard, length = cursor.shard, self._lengths[cursor.shard]
        if len(samples) < count:
            raise ValueError(f"Shard {shard} has fewer samples than the {length} in shard_lengths.")
        if cursor.offset + count == length and next(cursor.samples, _END) is not _END:
            raise ValueError(
                f"Shard {shard} has more samples than the {length} in shard_lengths, "
                "or read_shard does not begin at `start`."
            )
        return samples

    def _keep(self, lane: int, cursor: _Cursor) -> None:
        if cursor.offset == self._lengths[cursor.shard]:
            _close(cursor)
            return
        self._cursors[lane] = cursor
        if len(self._cursors) > MAX_OPEN_SHARDS:
            _close(self._cursors.pop(next(iter(self._cursors))))


def _close(cursor: _Cursor) -> None:
    if close := getattr(cursor.samples, "close", None):
        close()


Samples = IndexedSamples | StreamedSamples


def samples_of(dataset: Any) -> Samples:
    if hasattr(dataset, "shard_lengths") and hasattr(dataset, "read_shard"):
        return StreamedSamples(dataset)
    # PyTorch's streams inherit a `__getitem__` that only raises.
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"GlobalBatches cannot seek in a {type(dataset).__name__}. A data set needs __len__ and "
            "__getitem__, or if it is streamed, shard_lengths and read_shard(shard, start)."
        )
    return IndexedSamples(dataset)
