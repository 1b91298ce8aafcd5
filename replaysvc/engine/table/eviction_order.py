"""Which stream has the oldest step in the FIFO."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Generator
from functools import partial

from replaysvc.core.locks import TableLocks, requires
from replaysvc.engine.table.streams import Stream, Streams
from replaysvc.sampling.index import StepIndex


class EvictionOrder:
    """A heap with an entry (arrival, stream) for each stream that has steps in the FIFO.

    An entry may be earlier than its stream's oldest step, never later. The write lock guards it.
    """

    def __init__(self, locks: TableLocks, index: StepIndex, streams: Streams) -> None:
        self.locks = locks
        self._index = index
        self._streams = streams
        self._heap: list[tuple[int, int]] = []

    @requires("write")
    def enter(self, stream: Stream) -> None:
        if not stream.in_eviction_order and stream.first < stream.next:
            stream.in_eviction_order = True
            heapq.heappush(self._heap, (self._index.arrival(stream.number, stream.first), stream.number))

    def drop_forgotten(self) -> None:
        if len(self._heap) > 2 * len(self._streams):
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._streams)

    @property
    def earliest(self) -> int:
        return self._heap[0][0]

    @requires("write")
    def oldest_first(self, before: float = math.inf) -> Generator[tuple[int, Stream], None, None]:
        """Each stream whose entry is `before` that arrival, with the entry. Close it to put them back."""
        visited = []
        try:
            while self._heap and self._heap[0][0] < before:
                arrival, number = heapq.heappop(self._heap)
                if stream := self._streams.get(number):
                    visited.append(stream)
                    yield arrival, stream
        finally:
            for stream in visited:
                stream.in_eviction_order = False
                self.enter(stream)

    def first_from(self, stream: Stream, floor: int, at_most: int) -> int:
        """The position of its first step that arrived at `floor` or later. `at_most` steps come before."""
        arrival = partial(self._index.arrival, stream.number)
        position = stream.first
        while position < stream.next:
            chunk = stream.chunks.overlapping(position, position + 1)[0]
            candidates = range(position, min(chunk.stop, position + at_most + 1))
            older = bisect_left(candidates, floor, key=arrival)
            if older < len(candidates):
                return position + older
            position = stream.first_stored(candidates.stop)
        return position
