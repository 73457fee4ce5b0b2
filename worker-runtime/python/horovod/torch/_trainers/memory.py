"""A worker's snapshots, in two anonymous files that its agent keeps open.

Each begins with a header. A snapshot is written to the file that does not have the last, and its header
is written after it, so a kill at any point leaves a whole one.
"""

import contextlib
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_HEADER = struct.Struct("<4Q")
_NOTE = struct.Struct("<Q")
# Two notes follow the header of the first file.
_REACHED_STEP_AT, _CLAIM_AT = 64, 72
_DATA_AT = mmap.ALLOCATIONGRANULARITY


class Header(NamedTuple):
    """A later snapshot compares as greater."""

    step: int
    is_final: bool
    training_milliseconds: int
    # 0 while the file has no whole snapshot.
    length: int


class _File:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._mapped = memoryview(b"")

    def read(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack(os.pread(self._descriptor, layout.size, offset).ljust(layout.size, b"\0"))

    def write(self, layout: struct.Struct, offset: int, *numbers: int) -> None:
        os.pwrite(self._descriptor, layout.pack(*numbers), offset)

    def header(self) -> Header | None:
        step, is_final, milliseconds, length = self.read(_HEADER, 0)
        return Header(step, bool(is_final), milliseconds, length) if length else None

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def data(self, length: int) -> memoryview:
        if len(self._mapped) < length:
            if self.size() < _DATA_AT + length:
                # A trainer's logs grow with each step, which must not cost a new mapping each time.
                os.ftruncate(self._descriptor, _DATA_AT + length + (1 << 20))
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self._mapped = memoryview(
                mmap.mmap(self._descriptor, self.size() - _DATA_AT, flags, offset=_DATA_AT)
            )
        return self._mapped[:length]


class SnapshotMemory:
    """All of a worker's ranks read it, and only the first writes."""

    def __init__(self) -> None:
        self._files = [_File(path) for path in os.environ["ROUNDEL_SNAPSHOTS"].split(":")]
        # A checkpoint is being written from it.
        self._pinned: _File | None = None

    def _latest(self) -> _File:
        return max(self._files, key=lambda file: file.header() or ())

    def header(self) -> Header | None:
        return self._latest().header()

    def read(self) -> memoryview:
        header = self.header()
        assert header is not None
        return self._latest().data(header.length)

    def pin(self) -> memoryview:
        """Like `read`, but later snapshots leave this one alone until `unpin`."""
        self._pinned = self._latest()
        return self.read()

    def unpin(self) -> None:
        self._pinned = None

    def _free_file(self) -> _File:
        kept = self._pinned or self._latest()
        return next(file for file in self._files if file is not kept)

    def reserve(self, length: int) -> None:
        self._free_file().data(length)

    @contextlib.contextmanager
    def writing(self, header: Header) -> Iterator[memoryview]:
        file = self._free_file()
        file.write(_HEADER, 0, 0, 0, 0, 0)
        yield file.data(header.length)
        file.write(_HEADER, 0, *header)

    @property
    def reached_step(self) -> int:
        """The last step that was taken, whether or not a snapshot has it."""
        return self._files[0].read(_NOTE, _REACHED_STEP_AT)[0]

    @reached_step.setter
    def reached_step(self, step: int) -> None:
        self._files[0].write(_NOTE, _REACHED_STEP_AT, step)

    @property
    def claim(self) -> int:
        """The last attempt in which a trainer was protected here, or 0."""
        return self._files[0].read(_NOTE, _CLAIM_AT)[0]

    @claim.setter
    def claim(self, attempt: int) -> None:
        self._files[0].write(_NOTE, _CLAIM_AT, attempt)

    def room(self) -> int:
        """The bytes that the snapshots may take in all."""
        return _free_bytes() + sum(file.size() for file in self._files)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0].rstrip(":"): int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within the machine, and within the container's limit. Cached files count as free."""
    free = [_numbers(Path("/proc/meminfo"))["MemAvailable"] << 10]
    for limit, usage in ("memory.max", "anon"), ("memory/memory.limit_in_bytes", "rss"):
        # The other version of cgroups has no such file, and the limit may be "max".
        with contextlib.suppress(OSError, ValueError, KeyError):
            used = _numbers((cgroup / limit).with_name("memory.stat"))
            free.append(int((cgroup / limit).read_text()) - used[usage] - used.get("shmem", 0))
    return min(free)
