"""Patches: the rewritten rows of one chunk's worth of positions, in an append-only file.

A patch lies over its steps wherever they are stored, so sealing and moving chunks leave it alone. A record
holds every column that one update gave to a run of steps, so a crash leaves all of them or none. Nothing
is overwritten: when a patch has grown, its chunks are written anew with it applied.
"""

import errno
import itertools
import struct
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from replaysvc.codec import Bytes, Run
from replaysvc.codec.checksum import crc32, crc32_combine
from replaysvc.core import limits
from replaysvc.core.schema import Array
from replaysvc.storage import format, records
from replaysvc.storage.directory import Directory
from replaysvc.storage.edit import PatchEntry
from replaysvc.storage.filesystem import File
from replaysvc.storage.format import Damage

# A record's label has one of these for each part: start, stop, column, size, CRC.
_PART = struct.Struct("<QQIII")
_START, _STOP, _COLUMN = 0, 1, 2  # a row of the index is those five and the part's offset
_COPY_BYTES = 4 << 20


class Rewrite(NamedTuple):
    start: int
    stop: int
    parts: Sequence[tuple[int, Bytes]]  # (column, part)


class Patch:
    """Callers of `append` and `sync` hold its `lock`, which comes before every other. Readers need none."""

    def __init__(self, directory: Directory, name: str, entry: PatchEntry) -> None:
        """A new one. Its file is made by the first `append`."""
        self._directory = directory
        self.name = name
        self.stream, self.start, self.stop = entry[:3]
        self.shared = entry.size is not None  # with a checkpoint or a fork, so that it can take no more
        self.size = entry.size or 0
        self.counted = 0  # the size that its table's totals include
        self.base_size = 0  # of the steps that it lies over, when it was last written to
        self.growing = False  # whether more steps were to come under it then
        self.durable = False  # the manifest lists it
        self.broken = False  # after a failed fsync, only compacting can make its rows durable
        self.dropped = False
        self.lock = threading.Lock()
        self._index: Array | None = np.empty((0, 6), np.int64)
        self._torn = False
        self._doubtful = range(0)  # the bytes that an earlier process wrote and never saw synced
        self._load_lock = threading.Lock()

    @classmethod
    def examine(cls, directory: Directory, name: str, entry: PatchEntry, *, durable: bool) -> "Patch":
        """One that a start finds. Its records are read on first use, to keep the start short."""
        patch, file = cls(directory, name, entry), directory.open_once(name)
        committed = records.read_header(file, format.PATCH, name)
        if (entry.size or committed) > file.size():
            raise Damage(name, "is cut short")
        patch.size, patch.durable, patch._index = entry.size or file.size(), durable, None
        return patch

    def entry(self, *, share: bool = False) -> PatchEntry:
        return PatchEntry(self.stream, self.start, self.stop, self.size if share or self.shared else None)

    @property
    def parts(self) -> int:
        return 0 if self._index is None else len(self._index)

    def index(self) -> Array:
        """The parts in the order written. The array never changes, so it is a consistent view."""
        if self._index is None:
            with self._load_lock:
                if self._index is None:
                    self._index = self._scan()
        return self._index

    def _scan(self) -> Array:
        file = self._directory.open(self.name)
        committed, size = records.read_header(file, format.PATCH, self.name), file.size()
        if self.shared:
            committed = size = self.size
        rows: list[tuple[int, ...]] = []
        offset = records.HEADER_BYTES
        while record := records.read_at(file, offset, size):
            if not _fits(record) or (offset >= committed and record.payload(file) is None):
                break
            rows += _index_rows(record.label, record.offset)
            offset = record.offset + record.size
        if offset < committed:
            raise Damage(self.name, f"is damaged or cut short at byte {offset}")
        self.size, self._torn = offset, offset < size
        self._doubtful = range(committed if self.durable else 0, offset)
        return np.array(rows, np.int64).reshape(-1, 6)

    def append(self, rewrites: Sequence[Rewrite]) -> None:
        index = self.index()
        if not self.size:
            self._directory.create(self.name).write(0, [records.header(format.PATCH)])
            self.size = records.HEADER_BYTES
        file = self._writable_file()
        if self._torn:
            # Whole records can survive beyond a torn one, and must never come to follow newer ones.
            file.truncate(self.size)
            self._fsync(file)
        entries, rows, end = [], [], self.size
        for start, stop, parts in rewrites:
            label, whole = b"", 0
            for column, part in parts:
                checksum = crc32(part)
                label += _PART.pack(start, stop, column, len(part), checksum)
                whole = crc32_combine(whole, checksum, len(part))
            entries.append(records.Entry(label, [part for _, part in parts], whole))
            end += entries[-1].size
            rows += _index_rows(label, end - sum(len(part) for _, part in parts))
        self._torn = True
        self.size = records.append(file, self.size, entries)
        self._torn = False
        self._index = np.concatenate((index, np.array(rows, np.int64)))

    def sync(self) -> None:
        self.index()
        file = self._writable_file()
        # If that process's fsync failed, the kernel holds these pages as clean, and would skip them.
        for offset in self._doubtful[::_COPY_BYTES]:
            file.write(offset, [file.read(offset, min(_COPY_BYTES, self._doubtful.stop - offset))])
        self._doubtful = range(0)
        if self._torn:  # so that its size on disk is that of its records, which a checkpoint relies on
            file.truncate(self.size)
        self._fsync(file)
        self._torn = False
        records.mark_committed(file, self.size)

    def check(self) -> None:
        """Raise Damage unless its records can be listed and the file is still in its place."""
        self.index()
        self._directory.check_size(self.name, self.size)

    def _writable_file(self) -> File:
        if self.broken:
            raise OSError(errno.EIO, "an earlier fsync failed")
        return self._directory.open(self.name, writable=True)

    def _fsync(self, file: File) -> None:
        try:
            file.sync()
        except OSError:
            self.broken = True
            raise

    def overlay(self, index: Array, column: int, start: int, stop: int) -> list[tuple[int, int, Run | None]]:
        """Cover [start, stop) with the newest rows, as (start, stop, run); None where there are none."""
        touching = index[
            (index[:, _COLUMN] == column) & (index[:, _START] < stop) & (index[:, _STOP] > start)
        ]
        if not len(touching):
            return [(start, stop, None)]
        parts = touching.tolist()
        owner = np.full(stop - start, -1)
        for number, part in enumerate(parts):
            owner[max(part[_START] - start, 0) : part[_STOP] - start] = number
        edges = [0, *(np.flatnonzero(owner[1:] != owner[:-1]) + 1).tolist(), len(owner)]
        cover: list[tuple[int, int, Run | None]] = []
        data: dict[int, bytes] = {}
        for low, high in itertools.pairwise(edges):
            run = None
            if (number := int(owner[low])) >= 0:
                if number not in data:
                    data[number] = self.read_part(parts[number])
                run = Run(data[number], start + low - parts[number][_START], high - low)
            cover.append((start + low, start + high, run))
        return cover

    def read_part(self, row: Sequence[int]) -> bytes:
        *_, size, checksum, offset = row
        data = self._directory.open(self.name).read(offset, size)
        if len(data) != size or crc32(data) != checksum:
            raise Damage(self.name, f"fails its checksum between bytes {offset} and {offset + size}")
        return data


def over(patches: Sequence[Patch], start: int, stop: int) -> Sequence[Patch]:
    """Those of one stream's patches that meet a range."""
    first = bisect_right(patches, start, key=attrgetter("stop"))
    return patches[first : bisect_left(patches, stop, first, key=attrgetter("start"))]


def _fits(record: records.Record) -> bool:
    if len(record.label) % _PART.size:
        return False
    parts = list(_PART.iter_unpack(record.label))
    in_range = all(start < stop <= limits.STREAM_STEPS for start, stop, *_ in parts)
    return in_range and sum(size for *_, size, _ in parts) == record.size


def _index_rows(label: bytes, offset: int) -> list[tuple[int, ...]]:
    rows: list[tuple[int, ...]] = []
    for start, stop, column, size, checksum in _PART.iter_unpack(label):
        rows.append((start, stop, column, size, checksum, offset))
        offset += size
    return rows
