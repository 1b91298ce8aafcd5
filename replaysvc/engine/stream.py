"""One writer's steps."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from replaysvc import tokens
from replaysvc.storage.chunk import Chunk
from replaysvc.storage.chunk_series import ChunkSeries
from replaysvc.storage.journal import StreamRecord
from replaysvc.storage.meta import TableMeta


@dataclass(slots=True, eq=False)
class Stream:
    number: int
    token: bytes
    worker: int | str
    first: int = 0  # the oldest position in the FIFO, or `next` if it has none there
    next: int = 0
    closed: bool = False
    chunks: ChunkSeries = field(default_factory=ChunkSeries)
    served: int = 0  # in a Fifo table, the end of the last window served
    writer: object | None = None  # the connection that may append
    last_active: float = field(default_factory=time.time)
    in_eviction_order: bool = False
    tag: int = field(init=False)  # the part of its token that is in its step ids

    def __post_init__(self) -> None:
        self.tag = tokens.tag_of(self.token)

    @property
    def growing_chunk(self) -> Chunk | None:
        return last if (last := self.chunks.last) and last.growing else None

    def record(self) -> StreamRecord:
        return StreamRecord(self.number, self.token.hex(), self.worker, self.first, self.next, self.closed)

    def chunk_header(self, table: TableMeta) -> dict[str, Any]:
        """What makes one of its chunk files describe itself."""
        assert table.schema is not None
        about = {"table": table.name, "table_id": table.id, "fields": table.schema.to_layout()}
        return about | {"worker": self.worker, "token": self.token.hex()}

    def live_spans(self) -> list[tuple[int, int]]:
        return spans_of(self.chunks, self.first)


def spans_of(chunks: Iterable[Chunk], first: int = 0) -> list[tuple[int, int]]:
    """The unbroken ranges that `chunks` hold from position `first` on."""
    spans: list[tuple[int, int]] = []
    for chunk in chunks:
        if spans and spans[-1][1] == chunk.start:
            spans[-1] = spans[-1][0], chunk.stop
        elif chunk.stop > first:
            spans.append((max(chunk.start, first), chunk.stop))
    return spans
