"""One stream's chunks, as they were at one moment."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from replaysvc.storage.chunk import Chunk

_START, _STOP = attrgetter("start"), attrgetter("stop")
_STALE_SHARE = 16  # a list is copied once one in this many of its chunks has been dropped


class ChunkSeries:
    """Chunks in order, with gaps only where steps are gone. It never changes, so a reader may keep it.

    It is a range of a list that its successors share and only append to. Adding and evicting
    therefore cost the same however long the stream is. Only the newest series may be extended.
    """

    __slots__ = ("_all", "_high", "_low")

    def __init__(self, chunks: list[Chunk] | None = None, low: int = 0) -> None:
        self._all = [] if chunks is None else chunks
        self._low, self._high = low, len(self._all)

    def __len__(self) -> int:
        return self._high - self._low

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._all[self._low : self._high])

    @property
    def last(self) -> Chunk | None:
        return self._all[self._high - 1] if self._high > self._low else None

    def overlapping(self, start: int, stop: int) -> list[Chunk]:
        """Those that hold a step of [start, stop)."""
        chunks = self._all
        first = bisect_right(chunks, start, self._low, self._high, key=_STOP)
        if first < self._high and chunks[first].start < stop <= chunks[first].stop:
            return [chunks[first]]
        return chunks[first : bisect_left(chunks, stop, first, self._high, key=_START)]

    def first_from(self, position: int) -> Chunk | None:
        """The chunk that holds `position`, or else the next one."""
        at = bisect_right(self._all, position, self._low, self._high, key=_STOP)
        return self._all[at] if at < self._high else None

    def extended(self, chunks: Sequence[Chunk]) -> "ChunkSeries":
        assert self._high == len(self._all)
        self._all += chunks
        return ChunkSeries(self._all, self._low)

    def without(self, gone: Sequence[Chunk]) -> "ChunkSeries":
        """`gone` are some of its chunks, in order."""
        chunks, low = self._all, self._low
        assert self._high == len(chunks)
        first, last = (bisect_left(chunks, chunk.start, low, key=_START) for chunk in (gone[0], gone[-1]))
        if last + 1 - low == len(gone) and (last + 1) * _STALE_SHARE < len(chunks):
            return ChunkSeries(chunks, last + 1)
        leaving = set(gone)
        between = [chunk for chunk in chunks[first:last] if chunk not in leaving]
        return ChunkSeries(chunks[low:first] + between + chunks[last + 1 :])
