"""Windows served in order: the online queue, and the walk that it shares with `Fifo`."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from replaysvc.sampling.index import StepIndex
from replaysvc.sampling.valid import ValidWindows

# A window stays fresh until the table has taken in this many more steps, or 64 batches' worth.
BACKLOG_STEPS = 1 << 16
_SEARCH_STEPS = 1024


def next_valid(valid: ValidWindows, stream: int, start: int, stop: int) -> int:
    """The first start from `start` on whose window is valid, or else the first that is unfinished."""
    index, length = valid.index, valid.shape.length
    while start + length <= stop:
        if valid.mask.item(index.slot(stream, start + length - 1)):
            break
        ends = np.arange(start + length - 1, min(stop, start + length + _SEARCH_STEPS))
        found = valid.mask.take(index.slots(np.full(len(ends), stream), ends))
        start += int(found.argmax()) if found.any() else len(ends)
    return start


class Cursor(NamedTuple):
    stream: int
    start: int
    stop: int
    not_before: int = 0  # none of its windows was finished before this arrival


def earliest_finished(
    valid: ValidWindows, cursors: Iterator[Cursor], stride: int, limit: int
) -> list[tuple[int, int]]:
    """Up to `limit` windows as (stream, start), walking each cursor by `stride`.

    `cursors` come in order of `not_before`, and only as many are looked at as could matter.
    """
    index, length = valid.index, valid.shape.length
    heap: list[tuple[int, int, int, int]] = []

    def offer(stream: int, cursor: int, stop: int) -> None:
        start = next_valid(valid, stream, cursor, stop)
        if start + length <= stop:
            heapq.heappush(heap, (index.arrival(stream, start + length - 1), stream, start, stop))

    taken: list[tuple[int, int]] = []
    upcoming = next(cursors, None)
    while len(taken) < limit:
        if upcoming and (not heap or upcoming.not_before <= heap[0][0]):
            offer(upcoming.stream, upcoming.start, upcoming.stop)
            upcoming = next(cursors, None)
        elif heap:
            _, stream, start, stop = heapq.heappop(heap)
            taken.append((stream, start))
            offer(stream, start + stride, stop)
        else:
            break
    return taken


class OnlineQueue:
    """One cursor for each stream that has unserved steps. It is not saved, so a restart empties it."""

    def __init__(self, index: StepIndex) -> None:
        self._index = index
        self._fresh: dict[int, tuple[int, int]] = {}  # stream: (cursor, stop)

    @property
    def steps(self) -> int:
        return sum(stop - cursor for cursor, stop in self._fresh.values())

    def note_steps(self, stream: int, start: int, stop: int) -> None:
        self._fresh[stream] = self._fresh.get(stream, (start, stop))[0], stop

    def note_eviction(self, stream: int, first: int) -> None:
        if stream in self._fresh and self._fresh[stream][0] < first:
            self._advance(stream, first)

    def _advance(self, stream: int, cursor: int) -> None:
        stop = self._fresh[stream][1]
        if cursor < stop:
            self._fresh[stream] = cursor, stop
        else:
            del self._fresh[stream]

    def peek(self, valid: ValidWindows, limit: int) -> list[tuple[int, int]]:
        """The next fresh windows, as (stream, start). What has gone stale is dropped."""
        length = valid.shape.length
        stale_before = self._index.next_arrival - max(BACKLOG_STEPS, 64 * length * limit)
        cursors = []
        for stream, (cursor, stop) in list(self._fresh.items()):
            if stop - cursor < length:
                if self._index.arrival(stream, stop - 1) < stale_before:
                    del self._fresh[stream]
                continue
            if self._index.arrival(stream, cursor + length - 1) < stale_before:
                ends = range(cursor + length - 1, stop, length)
                cursor += length * bisect_left(ends, stale_before, key=partial(self._index.arrival, stream))
            cursor = next_valid(valid, stream, cursor, stop)
            self._advance(stream, cursor)
            cursors.append(Cursor(stream, cursor, stop))
        return earliest_finished(valid, iter(cursors), length, limit)

    def take(self, taken: Iterable[tuple[int, int]], length: int) -> None:
        for stream, start in taken:
            self._advance(stream, start + length)
