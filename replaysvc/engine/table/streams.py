"""A table's streams. A stream is one writer's steps."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from replaysvc.core import stream_keys
from replaysvc.core.locks import TableLocks, requires
from replaysvc.storage.chunk import Chunk
from replaysvc.storage.chunk_series import ChunkSeries
from replaysvc.storage.journal import StreamRecord
from replaysvc.storage.meta import TableMeta


@dataclass(slots=True, eq=False)
class Stream:
    """`first <= next`, and its chunks hold every step between the two that damage has not taken."""

    number: int
    key: bytes
    worker: int | str
    first: int = 0  # the oldest position in the FIFO, or `next` if it has none there
    next: int = 0
    closed: bool = False
    chunks: ChunkSeries = field(default_factory=ChunkSeries)
    served: int = 0  # in a Fifo table, the end of the last window served
    writer: object | None = None  # the connection that may append
    last_active: float = field(default_factory=time.time)
    in_eviction_order: bool = False
    tag: int = field(init=False)  # the part of its key that is in its step ids

    def __post_init__(self) -> None:
        self.tag = stream_keys.tag_of(self.key)

    @property
    def growing_chunk(self) -> Chunk | None:
        return last if (last := self.chunks.last) and last.growing else None

    def stop_growing(self) -> None:
        """Its next step will start a new chunk, so that the present one can be sealed."""
        if chunk := self.growing_chunk:
            chunk.growing = False

    def first_stored(self, position: int) -> int:
        """`position`, or the end of the gap that it lies in."""
        chunk = self.chunks.first_from(position)
        return max(position, chunk.start) if chunk else self.next

    def count_stored(self, start: int, stop: int) -> int:
        chunks = self.chunks.overlapping(start, stop) if start < stop else ()
        return sum(min(chunk.stop, stop) - max(chunk.start, start) for chunk in chunks)

    def record(self) -> StreamRecord:
        return StreamRecord(self.number, self.key.hex(), self.worker, self.first, self.next, self.closed)

    def chunk_header(self, table: TableMeta) -> dict[str, Any]:
        """What makes one of its chunk files describe itself."""
        assert table.schema is not None
        about = {"table": table.name, "table_id": table.id, "fields": table.schema.to_layout()}
        return about | {"worker": self.worker, "token": self.key.hex()}

    def live_spans(self) -> list[tuple[int, int]]:
        return spans_of(self.chunks, self.first)


class Streams(dict[int, Stream]):
    """By number, and in `by_key` under their keys. Adding and forgetting take both of the table's locks."""

    def __init__(self, locks: TableLocks) -> None:
        self.locks = locks
        self.by_key: dict[bytes, Stream] = {}
        self.next_number = 0
        self.unlogged: set[Stream] = set()  # whose record has changed since it was last logged
        self.emptied: set[Stream] = set()  # that may be ready to be forgotten
        self.newly_closed: set[Stream] = set()  # whose tails a Fifo table has yet to look at

    @requires("mutex", "write")
    def add(self, stream: Stream) -> None:
        self[stream.number] = self.by_key[stream.key] = stream
        self.next_number = max(self.next_number, stream.number + 1)

    @requires("mutex", "write")
    def forget(self, stream: Stream) -> None:
        del self[stream.number]
        self.by_key.pop(stream.key, None)
        self.newly_closed.discard(stream)


def spans_of(chunks: Iterable[Chunk], first: int = 0) -> list[tuple[int, int]]:
    """The unbroken ranges that `chunks` hold from position `first` on."""
    spans: list[tuple[int, int]] = []
    for chunk in chunks:
        if spans and spans[-1][1] == chunk.start:
            spans[-1] = spans[-1][0], chunk.stop
        elif chunk.stop > first:
            spans.append((max(chunk.start, first), chunk.stop))
    return spans
