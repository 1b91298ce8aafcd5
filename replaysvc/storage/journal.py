"""What the log's records say. A snapshot is made of the same records, so one reader serves both."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.core import limits
from replaysvc.core.schema import Array
from replaysvc.storage import format, log, records
from replaysvc.storage.block import MARK, Block
from replaysvc.storage.directory import ChunkName, Directory
from replaysvc.storage.format import Damage
from replaysvc.storage.meta import TableMeta
from replaysvc.storage.records import Entry

_META, _STATE, _STREAMS, _FILES, _STEPS, _PRIORITIES, _PRIORITY_PAGES = (bytes([k]) for k in b"MCSFBPG")
# Stream, tag, the chunk's start, the block's start and stop, columns, first priority, limiter credit.
_BLOCK = struct.Struct("<IIQQQIfd")
_PAGE_STEPS = 64


class StreamRecord(NamedTuple):
    number: int
    key: str  # hex
    worker: int | str
    first: int  # steps before it have left the FIFO
    next: int
    closed: bool


class NewSteps(NamedTuple):
    stream: int
    start: int
    stop: int
    priority: float


class Priorities(NamedTuple):
    streams: Array
    positions: Array
    values: Array


class PriorityPages(NamedTuple):
    keys: Array
    values: Array


def _json(kind: bytes, value: object) -> Entry:
    return Entry(kind, [json.dumps(value, separators=(",", ":")).encode()])


def meta_entry(meta: TableMeta) -> Entry:
    return Entry(_META, [meta.to_bytes()])


def state_entry(state: dict[str, Any]) -> Entry:
    return _json(_STATE, state)


def streams_entry(streams: Sequence[StreamRecord]) -> Entry:
    return _json(_STREAMS, streams)


def files_entry(added: Sequence[str] = (), removed: Sequence[str] = ()) -> Entry:
    """A file is added once it is durable and removed before it is deleted, so a missing one is noticed."""
    return _json(_FILES, [added, removed])


def block_entry(chunk: ChunkName, block: Block, priority: float, credit: float) -> Entry:
    where = chunk.stream, chunk.tag, chunk.start, block.start, block.stop
    return Entry(
        _STEPS + _BLOCK.pack(*where, len(block.parts), priority, credit), [block.marks, *block.parts]
    )


def priorities_entry(update: Priorities) -> Entry:
    typed = update.streams.astype("<u4"), update.positions.astype("<i8"), update.values.astype("<f4")
    return Entry(_PRIORITIES, [array.tobytes() for array in typed])


def priority_pages_entry(pages: PriorityPages) -> Entry:
    label = _PRIORITY_PAGES + len(pages.keys).to_bytes(4, "little")
    return Entry(label, [pages.keys.astype("<i8").tobytes(), pages.values.reshape(-1).view(np.uint8).data])


@dataclass
class Replayed:
    """The sum of a log's records."""

    meta: TableMeta | None = None
    state: dict[str, Any] = field(default_factory=dict)
    streams: dict[int, StreamRecord] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)  # that must exist
    ever_sealed: set[ChunkName] = field(default_factory=set)  # as generation 0
    blocks: dict[ChunkName, list[Block]] = field(default_factory=dict)
    priorities: list[NewSteps | Priorities | PriorityPages] = field(default_factory=list)
    credit: float = 0.0  # that the limiter earned after `state` was written
    steps_after_state: list[NewSteps] = field(default_factory=list)
    ends_with_state: bool = False
    damage: Damage | None = None

    def apply(self, label: bytes, payload: bytes) -> None:
        kind = label[:1]
        self.ends_with_state = kind == _STATE
        if kind == _STEPS:
            self._apply_block(label, payload)
        elif kind == _META:
            self.meta = TableMeta.from_bytes(payload, log.NAME)
        elif kind == _STATE:
            self.state, self.credit, self.steps_after_state = _parse_state(payload), 0.0, []
        elif kind == _STREAMS:
            self.streams.update({record.number: record for record in map(_parse_stream, json.loads(payload))})
        elif kind == _FILES:
            added, removed = json.loads(payload)
            names = [ChunkName.parse(name) for name in added if name.endswith(".chunk")]
            self.files.update(added)
            self.files.difference_update(removed)
            self.ever_sealed.update(name._replace(generation=0) for name in names if name)
        elif kind == _PRIORITIES:
            count = len(payload) // 16
            streams = np.frombuffer(payload, "<u4", count).astype(np.int64)
            positions = np.frombuffer(payload, "<i8", count, 4 * count)
            self.priorities.append(
                Priorities(streams, positions, np.frombuffer(payload, "<f4", count, 12 * count))
            )
        elif kind == _PRIORITY_PAGES:
            keys = np.frombuffer(payload, "<i8", int.from_bytes(label[1:], "little"))
            values = np.frombuffer(payload, "<f4", offset=keys.nbytes).reshape(len(keys), _PAGE_STEPS)
            self.priorities.append(PriorityPages(keys, values))
        else:
            raise ValueError(f"unknown kind {kind!r}")

    def _apply_block(self, label: bytes, payload: bytes) -> None:
        stream, tag, chunk_start, start, stop, columns, priority, credit = _BLOCK.unpack(label[1:])
        at = marks_end = (stop - start) * MARK.itemsize
        parts = []
        for _ in range(columns):
            size, rows, _ = codec.HEADER.unpack_from(payload, at)
            if rows != stop - start or not rows:
                raise ValueError("a part has another length than its block")
            parts.append(payload[at : at + codec.HEADER.size + size])
            at += codec.HEADER.size + size
        if at != len(payload) or not parts:
            raise ValueError("a block's parts do not fill it")
        if stream >= 1 << 31 or tag >= 1 << 24 or not chunk_start <= start < stop <= limits.STREAM_STEPS:
            raise ValueError("a block's place is out of range")
        block = Block(start, stop, tuple(parts), payload[:marks_end])
        self.blocks.setdefault(ChunkName(stream, tag, chunk_start, 0), []).append(block)
        self.priorities.append(NewSteps(stream, start, stop, priority))
        self.steps_after_state.append(NewSteps(stream, start, stop, priority))
        self.credit += credit


def _parse_state(payload: bytes) -> dict[str, Any]:
    state = dict(json.loads(payload))
    counters = [value for key, value in state.items() if key not in ("threshold", "flushed")]
    counters += dict(state.get("flushed", ())).values()
    if not all(isinstance(value, int | float) for value in counters):
        raise ValueError("a counter is not a number")
    return state


def _parse_stream(row: list[Any]) -> StreamRecord:
    record = StreamRecord(*row)
    bytes.fromhex(record.key)
    whole = all(isinstance(number, int) for number in (record.number, record.first, record.next))
    if not (
        whole and 0 <= record.number < 1 << 31 and 0 <= record.first <= record.next <= limits.STREAM_STEPS
    ):
        raise ValueError("a stream's numbers are out of range")
    return record


def replay(directory: Directory) -> Replayed:
    """Read every record that is whole. Damage is noted and skipped."""
    replayed = Replayed()
    try:
        file = directory.open_once(log.NAME)
    except FileNotFoundError:
        replayed.damage = Damage(log.NAME, "is missing")
        return replayed
    try:
        committed = records.read_header(file, format.LOG, log.NAME)
    except Damage as damage:
        replayed.damage, committed = damage, file.size()
    for record in records.salvage(file, committed):
        try:
            if record is None:
                raise Damage(log.NAME, "has a damaged or missing record")
            replayed.apply(*record)
        except Damage as damage:
            replayed.damage = damage
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError, struct.error) as error:
            replayed.damage = Damage(log.NAME, f"has a malformed record ({error})")
    return replayed
