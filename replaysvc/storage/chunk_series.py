"""One stream's chunks, as they were at one moment."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from replaysvc.storage.chunk import Chunk

_STALE_SHARE = 16  # a list is copied once one in this many of its chunks has been dropped


class ChunkSeries:
    """Chunks in order, with gaps only where steps are gone. It never changes, so a reader may keep it.

    It is a range of a list that its successors share and only append to. Adding and evicting
    therefore cost the same however long the stream is. Only the newest series may be extended.
    """

    __slots__ = ("_all", "_high", "_low", "_starts")

    def __init__(
        self, chunks: list[Chunk] | None = None, starts: "array[int] | None" = None, low: int = 0
    ) -> None:
        self._all = [] if chunks is None else chunks
        self._starts = array("q") if starts is None else starts  # packed, so that a search stays in the cache
        self._low, self._high = low, len(self._all)

    def __len__(self) -> int:
        return self._high - self._low

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._all[self._low : self._high])

    @property
    def last(self) -> Chunk | None:
        return self._all[self._high - 1] if self._high > self._low else None

    def _index_from(self, position: int) -> int:
        at = bisect_right(self._starts, position, self._low, self._high)
        return at - 1 if at > self._low and self._all[at - 1].stop > position else at

    def overlapping(self, start: int, stop: int) -> list[Chunk]:
        """Those that hold a step of [start, stop)."""
        first = self._index_from(start)
        if first < self._high and (chunk := self._all[first]).start < stop <= chunk.stop:
            return [chunk]
        return self._all[first : bisect_left(self._starts, stop, first, self._high)]

    def first_from(self, position: int) -> Chunk | None:
        """The chunk that holds `position`, or else the next one."""
        at = self._index_from(position)
        return self._all[at] if at < self._high else None

    def extended(self, chunks: Sequence[Chunk]) -> "ChunkSeries":
        assert self._high == len(self._all)
        self._all += chunks
        self._starts.extend(chunk.start for chunk in chunks)
        return ChunkSeries(self._all, self._starts, self._low)

    def without(self, gone: Sequence[Chunk]) -> "ChunkSeries":
        """`gone` are some of its chunks, in order."""
        chunks, starts, low = self._all, self._starts, self._low
        assert self._high == len(chunks)
        first, stop = bisect_left(starts, gone[0].start, low), bisect_right(starts, gone[-1].start, low)
        if stop - low == len(gone) and stop * _STALE_SHARE < len(chunks):
            return ChunkSeries(chunks, starts, stop)
        leaving = set(gone)
        between = [chunk for chunk in chunks[first:stop] if chunk not in leaving]
        return ChunkSeries(
            chunks[low:first] + between + chunks[stop:],
            starts[low:first] + array("q", [chunk.start for chunk in between]) + starts[stop:],
        )
