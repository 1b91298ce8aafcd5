"""Builds a table's folder from the messages of a copy.

The messages come from a client, so all of them are checked, and the files are written anew: the
folder holds nothing that a store would not have written itself.
"""

import contextlib
import dataclasses
import json
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaysvc.codec import Bytes
from replaysvc.core import limits, stream_keys
from replaysvc.core.errors import InvalidRequest, quoted
from replaysvc.core.schema import Array
from replaysvc.engine.store import Engine
from replaysvc.engine.table.streams import Stream
from replaysvc.engine.write import imports
from replaysvc.engine.write.ingest import check_parts
from replaysvc.protocol import wire
from replaysvc.sampling.index import FIRST, LAST, PAGE, PAGE_BITS
from replaysvc.sampling.reservoir import NO_THRESHOLD
from replaysvc.storage import chunk_file, format, journal, log, meta, records
from replaysvc.storage.block import MARK, Block, merge
from replaysvc.storage.directory import ChunkName, remove_tree
from replaysvc.storage.meta import TableMeta
from replaysvc.v1 import replay_pb2 as pb

_MAX_STREAM = (1 << 31) - 2
_MAX_CHUNK_BYTES = 64 << 20
_BLOCK_OVERHEAD = 100  # for each part in memory
_MAX_COUNTERS = 64
_COUNTER_RANGES = {
    "next_stream": (0, _MAX_STREAM + 1),
    "shards": (1, limits.SHARDS),
    "threshold": (0, NO_THRESHOLD),
}
# Recency takes memory by the span of the FIFO's arrivals, which only lost steps can stretch.
_MAX_LOST_ARRIVALS = 1 << 26


def _check_counters(text: str) -> dict[str, Any]:
    try:
        counters = json.loads(text)
    except (ValueError, RecursionError):
        counters = None
    if not isinstance(counters, dict) or len(counters) > _MAX_COUNTERS or "clean_epoch" in counters:
        raise InvalidRequest("A copy's counters must be a small JSON object, as Backup gives it.")
    for name, value in counters.items():
        what = f"The counter {quoted(limits.check_name('counter name', name))}"
        if name in ("balance", "max_priority"):
            low, high = (-(2.0**62), 2.0**62) if name == "balance" else (0, limits.PRIORITY)
            if isinstance(value, int) and abs(value) > sys.float_info.max:
                value = None
            counters[name] = limits.check_float(what, value, low, high)
        elif value is not None or name != "threshold":
            counters[name] = limits.check_int(what, value, *_COUNTER_RANGES.get(name, (0, 1 << 62)))
    return counters


class Restore:
    """One Restore call. Until its last message the folder has a draft's name, which a restart deletes."""

    def __init__(self, engine: Engine, header: pb.CopyPart) -> None:
        if not header.HasField("info"):
            raise InvalidRequest("A Restore call's first part must describe the table.")
        self._engine = engine
        self._counters = _check_counters(header.counters)
        self._meta = self._describe(header.info)
        self._streams: dict[int, Stream] = {}
        self._tokens: set[bytes] = set()
        self._plans: imports.Plans = {}
        self._barred: list[meta.Barred] = []
        self._blocks: list[Block] = []  # of the chunk being gathered
        self._gathered_bytes = 0
        self._reached = (-1, 0, -1)  # the last step's stream, its position + 1, and its arrival
        self._arrivals: list[Array] = []
        self._oldest_live = self._counters.get("next_arrival", 0)
        self._last_page: tuple[int, Array | float] = -1, 0.0
        self._log_size = records.HEADER_BYTES
        self._draft = engine.make_draft()
        try:
            self._log = self._draft.create(log.NAME)
            self._record(journal.meta_entry(self._meta))
        except BaseException:
            self.close()
            raise

    def _describe(self, info: pb.TableInfo) -> TableMeta:
        settings = wire.settings_from_wire(info)
        schema = wire.schema_from_wire(info) if info.fields else None
        described = TableMeta(info.table_id, limits.check_name("table name", info.table), settings, schema)
        self._engine.check_adoptable(described)
        if described.id and self._engine.is_free(described):
            return described
        if settings.reservoir and settings.reservoir.seed is None:
            # The id stood in for the seed, and the reservoir's contents follow from that.
            seeded = dataclasses.replace(settings.reservoir, seed=described.id)
            settings = dataclasses.replace(settings, reservoir=seeded)
        return dataclasses.replace(described, id=secrets.randbits(64), settings=settings)

    def _record(self, entry: records.Entry) -> None:
        self._log_size = records.append(self._log, self._log_size, [entry])

    def add(self, message: pb.CopyPart, payload: Sequence[Bytes]) -> None:
        self._engine.resources.check_room(message.ByteSize() + sum(map(len, payload)))
        if message.streams:
            self._record(journal.streams_entry([self._add_stream(sent).record() for sent in message.streams]))
        if message.plans:
            imports.amend(self._plans, list(message.plans))
        if payload:
            self._add_steps(message, payload)
        if message.last:
            self._finish()

    def _add_stream(self, sent: pb.StreamState) -> Stream:
        limits.check_int("The number of streams", len(self._streams) + 1, 1, limits.STREAMS)
        limits.check_int("A stream's id", sent.id, 0, _MAX_STREAM)
        limits.check_int("A stream's length", sent.next, 0, limits.STREAM_STEPS)
        limits.check_int("A stream's first position", sent.first, 0, sent.next)
        if len(sent.token) != stream_keys.SIZE or sent.token in self._tokens or sent.id in self._streams:
            raise InvalidRequest(
                f"Each stream needs an id and a token of {stream_keys.SIZE} bytes of its own."
            )
        if isinstance(worker := wire.worker_from_wire(sent.worker), str):
            limits.check_name("worker id", worker)
        self._tokens.add(sent.token)
        for span in sent.barred:
            limits.check_int("A barred range's end", span.stop, span.start, limits.STREAM_STEPS)
            self._barred.append(meta.Barred(sent.id, stream_keys.tag_of(sent.token), span.start, span.stop))
        self._streams[sent.id] = Stream(sent.id, sent.token, worker, sent.first, sent.next, sent.closed)
        return self._streams[sent.id]

    def _add_steps(self, message: pb.CopyPart, payload: Sequence[Bytes]) -> None:
        schema, stream = self._meta.schema, self._streams.get(message.stream)
        if schema is None or stream is None or len(payload) < 3:
            raise InvalidRequest(
                "Steps must have marks, priorities and blocks, and follow their fields and stream."
            )
        parts, width = payload[2:], len(schema.columns)
        counts = check_parts(parts, schema.columns, schema)
        start, stop = message.start, message.start + sum(counts)
        if (stream.number, start) < self._reached[:2] or stop > stream.next:
            raise InvalidRequest(
                "Steps must come once, in order of stream and position, and lie in their stream."
            )
        marks = self._check_marks(payload[0], stream, start, stop)
        if len(payload[1]):
            self._add_priorities(payload[1], stream, start, stop)
        if (stream.number, start) != self._reached[:2]:
            self._write_chunk()
        at = start
        for number, rows in enumerate(counts):
            if self._blocks and at + rows - self._blocks[0].start > limits.CHUNK_STEPS:
                self._write_chunk()
            own = tuple(map(bytes, parts[number * width : (number + 1) * width]))
            self._blocks.append(Block(at, at + rows, own, marks[at - start :][:rows].tobytes()))
            self._gathered_bytes += self._blocks[-1].size + _BLOCK_OVERHEAD * width
            at += rows
            self._reached = stream.number, at, int(marks["arrival"][-1])
        if message.ends_chunk or self._gathered_bytes > _MAX_CHUNK_BYTES:
            self._write_chunk()

    def _check_marks(self, data: Bytes, stream: Stream, start: int, stop: int) -> Array:
        if len(data) != (stop - start) * MARK.itemsize:
            raise InvalidRequest(f"Each step needs a mark of {MARK.itemsize} bytes.")
        marks = np.frombuffer(data, MARK)
        arrivals = marks["arrival"].copy()
        before = self._reached[2] if self._reached[0] == stream.number else -1
        if (
            arrivals[0] <= before
            or arrivals[-1] >= self._counters.get("next_arrival", 0)
            or (arrivals[1:] <= arrivals[:-1]).any()
            or (marks["flags"] > FIRST | LAST).any()
        ):
            raise InvalidRequest(
                "A stream's arrivals must rise and stay below next_arrival, with known flags."
            )
        self._arrivals.append(arrivals)
        if stream.first < stop:
            self._oldest_live = min(self._oldest_live, int(arrivals[max(0, stream.first - start)]))
        return marks

    def _add_priorities(self, data: Bytes, stream: Stream, start: int, stop: int) -> None:
        if len(data) != 4 * (stop - start) or not ((values := np.frombuffer(data, "<f4")) >= 0).all():
            raise InvalidRequest(
                "Priorities must be one float32 for each step, and neither NaN nor negative."
            )
        keys = stream.number << 32 | np.arange(start >> PAGE_BITS, (stop - 1 >> PAGE_BITS) + 1)
        pages = np.zeros((len(keys), PAGE), np.float32)
        if self._last_page[0] == keys[0]:  # a record replaces whole pages, so repeat the shared one
            pages[0] = self._last_page[1]
        pages.reshape(-1)[start % PAGE :][: len(values)] = values
        self._last_page = int(keys[-1]), pages[-1]
        self._record(journal.priority_pages_entry(journal.PriorityPages(keys, pages)))

    def _write_chunk(self) -> None:
        if not self._blocks:
            return
        described, stream = self._meta, self._streams[self._reached[0]]
        schema, settings = described.schema, described.settings
        assert schema is not None
        blocks = merge(self._blocks, schema, settings.grid(schema), settings.mutable_columns(schema))
        name = ChunkName(stream.number, stream.tag, blocks[0].start, 0)
        file = chunk_file.write(self._draft, name, stream.chunk_header(described), blocks)
        self._record(journal.files_entry(added=[file.name]))
        self._blocks, self._gathered_bytes = [], 0

    def _finish(self) -> None:
        self._write_chunk()
        self._check_arrivals()
        self._meta = dataclasses.replace(self._meta, barred=tuple(self._barred))
        self._record(journal.meta_entry(self._meta))
        self._record(journal.state_entry(self._counters))
        self._log.write(0, [records.header(format.LOG, self._log_size)])
        self._log.sync()
        if self._plans:
            imports.write(self._draft, self._plans)
        meta.write(self._draft, self._meta)
        self._engine.adopt(self._draft, self._meta)

    def _check_arrivals(self) -> None:
        arrivals = np.concatenate([np.empty(0, np.int64), *self._arrivals])
        self._arrivals.clear()
        arrivals.sort()
        if (arrivals[1:] == arrivals[:-1]).any():
            raise InvalidRequest("Two steps of the copy have the same arrival.")
        span = self._counters.get("next_arrival", 0) - self._oldest_live
        if span > 2 * len(arrivals) + _MAX_LOST_ARRIVALS and not self._meta.settings.selector.consumes:
            raise InvalidRequest(f"The copy has only {len(arrivals)} of the last {span} steps of its table.")

    def close(self) -> None:
        """Delete the draft, unless it has become the table."""
        self._draft.close()
        with contextlib.suppress(OSError):
            remove_tree(self._draft.fs, self._draft.path)
