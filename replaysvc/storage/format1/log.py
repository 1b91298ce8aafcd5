"""The log, which was also the manifest: it listed the files, the streams and every priority."""

import json
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.core import limits, stream_keys
from replaysvc.core.schema import Array
from replaysvc.storage import names
from replaysvc.storage.arrays import require
from replaysvc.storage.blocks import STEP_MARK, Blocks, as_objects
from replaysvc.storage.journal import NewSteps, Priorities, Replayed
from replaysvc.storage.meta import TableMeta

# Stream, tag, the chunk's start, the block's start and stop, columns, first priority, limiter credit.
_BLOCK = struct.Struct("<IIQQQIfd")
_PAGE_STEPS = 64


class ChunkName(NamedTuple):
    stream: int
    tag: int
    start: int
    generation: int  # rose each time a patch was compacted into the chunk

    def file(self, suffix: str) -> str:
        return f"{self.stream:08d}-{self.tag:06x}-{self.start:012d}-{self.generation}.{suffix}"

    @classmethod
    def parse(cls, name: str) -> "ChunkName | None":
        match = names.FORMAT_1_CHUNK.fullmatch(name)
        return match and cls(int(match[1]), int(match[2], 16), int(match[3]), int(match[4]))


class StreamRecord(NamedTuple):
    number: int
    key: str  # hex
    worker: int | str
    first: int = 0
    next: int = 0
    closed: bool = False


@dataclass
class Format1Log:
    """`replayed` lists every block, also those that must not be used. `blocks` tells their chunks."""

    replayed: Replayed = field(default_factory=Replayed)
    streams: dict[int, StreamRecord] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)  # that must exist
    ever_sealed: set[ChunkName] = field(default_factory=set)  # as generation 0
    blocks: dict[ChunkName, list[NewSteps]] = field(default_factory=dict)

    def apply(self, label: bytes, payload: bytes) -> None:
        kind, replayed = label[:1], self.replayed
        replayed.ends_with_counters = kind == b"C"
        if kind == b"B":
            self._apply_block(label, payload)
        elif kind == b"M":
            replayed.meta = TableMeta.from_bytes(payload, names.FORMAT_1_LOG)
        elif kind == b"C":
            replayed.set_counters(payload)
        elif kind == b"S":
            self.streams.update({row[0]: _stream(StreamRecord(*row)) for row in json.loads(payload)})
        elif kind == b"F":
            added, removed = json.loads(payload)
            sealed = [ChunkName.parse(name) for name in added if name.endswith(".chunk")]
            self.files.update(added)
            self.files.difference_update(removed)
            self.ever_sealed.update(name._replace(generation=0) for name in sealed if name)
        elif kind == b"P":
            count = len(payload) // 16
            streams = np.frombuffer(payload, "<u4", count).astype(np.int64)
            positions = np.frombuffer(payload, "<i8", count, 4 * count)
            self._add_priorities(streams, positions, 1, np.frombuffer(payload, "<f4", count, 12 * count))
        elif kind == b"G":
            keys = np.frombuffer(payload, "<i8", int.from_bytes(label[1:], "little"))
            values = np.frombuffer(payload, "<f4", len(keys) * _PAGE_STEPS, keys.nbytes)
            self._add_priorities(keys >> 32, (keys & 0xFFFFFFFF) * _PAGE_STEPS, _PAGE_STEPS, values)
        else:
            raise ValueError(f"unknown kind {kind!r}")

    def _add_priorities(self, streams: Array, starts: Array, count: int, values: Array) -> None:
        require(
            (starts >= 0) & (starts < limits.STREAM_STEPS) & (streams >= 0) & (streams < 1 << 31), "a step"
        )
        require(values >= 0, "a priority")
        self.replayed.changes.append(Priorities(streams, starts, starts + count, values))
        self.replayed.has_priorities = True

    def _apply_block(self, label: bytes, payload: bytes) -> None:
        stream, tag, chunk_start, start, stop, columns, priority, credit = _BLOCK.unpack(label[1:])
        require(stream < 1 << 31 and tag < 1 << 24, "a stream")
        require(chunk_start <= start < stop <= limits.STREAM_STEPS, "a block's place")
        marks = np.frombuffer(payload, STEP_MARK, stop - start)
        at, parts = marks.nbytes, []
        for _ in range(columns):
            size, rows, _ = codec.HEADER.unpack_from(payload, at)
            require(rows == stop - start, "a part's length")
            parts.append(payload[at : at + codec.HEADER.size + size])
            at += codec.HEADER.size + size
        require(at == len(payload) and len(parts) > 0, "a block's size")
        require((marks["arrival"] >= 0) & (marks["arrival"] < 1 << 62), "an arrival")
        block = Blocks.of_stream(
            stream, np.array([start, stop]), as_objects(parts)[None], marks["arrival"].copy()
        )
        new = NewSteps(block, block.marks(marks["flags"]), np.array([tag]), priority, credit)
        self.blocks.setdefault(ChunkName(stream, tag, chunk_start, 0), []).append(new)
        self.replayed.changes.append(new)
        self.replayed.steps_after_counters.append(new)


def _stream(record: StreamRecord) -> StreamRecord:
    require(all(isinstance(number, int) for number in (record.number, record.first, record.next)), "a stream")
    require(
        0 <= record.number < 1 << 31 and 0 <= record.first <= record.next <= limits.STREAM_STEPS, "a stream"
    )
    require(
        len(bytes.fromhex(record.key)) == stream_keys.SIZE and isinstance(record.worker, int | str), "a key"
    )
    return record
