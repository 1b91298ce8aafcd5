"""What a table holds: its streams, their chunks and the index, kept in step with each other.

Nothing here locks or touches the disk. Chunks that nobody keeps are handed over in `dropped`.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from replaysvc import tokens
from replaysvc.engine.stream import Stream, spans_of
from replaysvc.policies import Reservoir
from replaysvc.sampling.index import AWAITING_OFFER, HELD, IN_FIFO, IN_RESERVOIR, StepIndex
from replaysvc.sampling.queue import OnlineQueue
from replaysvc.sampling.reservoir import Splice, SpliceSample
from replaysvc.storage.block import MARK, Block
from replaysvc.storage.chunk import Chunk, OpenBlocks
from replaysvc.storage.directory import ChunkName
from replaysvc.storage.meta import Barred

_BLOCK_OVERHEAD = 400  # the Python objects of a block in memory


class Contents:
    def __init__(self) -> None:
        self.index = StepIndex()
        self.streams: dict[int, Stream] = {}
        self.by_token: dict[bytes, Stream] = {}
        self.next_stream = 0
        self.online: OnlineQueue | None = None
        self.reservoir: SpliceSample | None = None
        self.splices_offered = 0
        self.shards = 1
        self.steps = 0  # in the FIFO
        self.chunk_count = 0
        self.chunk_steps = 0
        self.file_bytes = 0
        self.patch_bytes = 0  # among those
        self.open_bytes = 0
        self.unsealed: dict[Chunk, None] = {}  # oldest first
        self.dropped: list[Chunk] = []
        self.unlogged: set[Stream] = set()  # whose record has changed since it was last logged
        self.emptied: set[Stream] = set()  # that may be ready to be forgotten
        self.newly_closed: set[Stream] = set()  # whose tails a Fifo table has yet to look at
        # (arrival of its oldest step, stream). An entry may be too early, never too late.
        self._eviction_order: list[tuple[int, int]] = []

    # Streams

    def add_stream(self, stream: Stream) -> None:
        self.streams[stream.number] = self.by_token[stream.token] = stream
        self.next_stream = max(self.next_stream, stream.number + 1)

    def close_stream(self, stream: Stream) -> None:
        stream.closed = True
        self.stop_growing(stream)
        self.unlogged.add(stream)
        self.emptied.add(stream)
        self.newly_closed.add(stream)
        if self.reservoir is not None:
            self._release(stream, self._splice_start(stream.next), stream.next, AWAITING_OFFER)

    def forget(self, streams: list[Stream]) -> None:
        for stream in streams:
            del self.streams[stream.number]
            self.by_token.pop(stream.token, None)
            self.newly_closed.discard(stream)
        if len(self._eviction_order) > 2 * len(self.streams):
            self._eviction_order = sorted(entry for entry in self._eviction_order if entry[1] in self.streams)

    def stop_growing(self, stream: Stream) -> None:
        if chunk := stream.growing_chunk:
            chunk.growing = False

    # Adding steps

    def append(self, stream: Stream, name: ChunkName, block: Block, priority: float, *, full: bool) -> None:
        """Add a block to the chunk `name`, which is the stream's growing chunk or a new one."""
        chunk = stream.growing_chunk
        if chunk is None or chunk.name != name:
            self.stop_growing(stream)
            chunk = Chunk(name, block.start, OpenBlocks(()))
            self.add_chunks(stream, [chunk])
        body = chunk.body
        assert isinstance(body, OpenBlocks)
        chunk.body = OpenBlocks((*body.blocks, block), body.size + block.size)
        self.chunk_steps += block.stop - chunk.stop
        chunk.stop, chunk.growing = block.stop, not full
        self.recount(chunk)

        marks = np.frombuffer(block.marks, MARK)
        holders = IN_FIFO if self.reservoir is None else IN_FIFO | AWAITING_OFFER
        self.index.put(stream.number, block.start, marks["arrival"], marks["flags"] | holders, priority)
        self.index.next_arrival += len(marks)
        self.steps += len(marks)
        if stream.first == stream.next:
            stream.first = block.start
        stream.next = block.stop
        self.enter_eviction_order(stream)
        if self.online is not None and not tokens.is_imported(stream.token):
            self.online.note_steps(stream.number, block.start, block.stop)
        if self.reservoir is not None:
            splice = self.reservoir.settings.splice
            for start in range(self._splice_start(block.start), block.stop - splice + 1, splice):
                self.splices_offered += 1
                self._offer(stream, start)

    def add_chunks(self, stream: Stream, chunks: list[Chunk]) -> None:
        stream.chunks = stream.chunks.extended(chunks)
        for chunk in chunks:
            self.chunk_count += 1
            self.chunk_steps += chunk.stop - chunk.start
            self.recount(chunk)

    def recount(self, chunk: Chunk) -> None:
        """Update the books after a chunk's version changed."""
        on_disk = in_memory = in_patch = 0
        body, patch = chunk.version
        if chunk.dropped or not isinstance(body, OpenBlocks):
            self.unsealed.pop(chunk, None)
        else:
            self.unsealed[chunk] = None
            in_memory = body.size + _BLOCK_OVERHEAD * len(body.blocks)
        if not chunk.dropped:
            in_patch = patch.size if patch else 0
            on_disk = (0 if isinstance(body, OpenBlocks) else body.size) + in_patch
        self.file_bytes += on_disk - chunk.counted[0]
        self.open_bytes += in_memory - chunk.counted[1]
        self.patch_bytes += in_patch - chunk.counted[2]
        chunk.counted = on_disk, in_memory, in_patch

    # Eviction

    def enter_eviction_order(self, stream: Stream) -> None:
        if not stream.in_eviction_order and stream.first < stream.next:
            stream.in_eviction_order = True
            arrival = self.index.arrival(stream.number, stream.first)
            heapq.heappush(self._eviction_order, (arrival, stream.number))

    @contextmanager
    def oldest_streams(self) -> Iterator[Iterator[tuple[int, Stream]]]:
        """The streams by their oldest step, each with an arrival that is not after that step's."""
        visited: list[Stream] = []

        def visit() -> Iterator[tuple[int, Stream]]:
            while self._eviction_order:
                arrival, number = heapq.heappop(self._eviction_order)
                if stream := self.streams.get(number):
                    visited.append(stream)
                    yield arrival, stream

        try:
            yield visit()
        finally:
            for stream in visited:
                stream.in_eviction_order = False
                self.enter_eviction_order(stream)

    def evict(self, capacity: int, max_bytes: int | None) -> None:
        """Remove the oldest steps from the FIFO until both bounds hold."""
        while self.steps > capacity:
            self._evict_oldest(self.steps - capacity)
        while max_bytes is not None and self.steps and self.file_bytes + self.open_bytes > max_bytes:
            self._evict_oldest(1 + self.steps // 256)

    def _evict_oldest(self, at_most: int) -> None:
        # No two steps share an arrival, so this floor has at most `at_most` steps below it.
        floor = self._eviction_order[0][0] + at_most
        while self._eviction_order and self._eviction_order[0][0] < floor:
            stream = self.streams.get(heapq.heappop(self._eviction_order)[1])
            if stream is not None:
                stream.in_eviction_order = False
                self.trim(stream, self._first_arrived_from(stream, floor, at_most))
                self.enter_eviction_order(stream)
        self.index.oldest_arrival = max(self.index.oldest_arrival, min(floor, self.index.next_arrival))

    def _first_arrived_from(self, stream: Stream, floor: int, at_most: int) -> int:
        arrival = partial(self.index.arrival, stream.number)
        position = stream.first
        while position < stream.next:
            chunk = stream.chunks.overlapping(position, position + 1)[0]
            candidates = range(position, min(chunk.stop, position + at_most + 1))
            older = bisect_left(candidates, floor, key=arrival)
            if older < len(candidates):
                return position + older
            position = self._first_stored(stream, candidates.stop)
        return position

    def _first_stored(self, stream: Stream, position: int) -> int:
        """`position`, or the end of the gap that it lies in."""
        chunk = stream.chunks.first_from(position)
        return max(position, chunk.start) if chunk else stream.next

    def count_stored(self, stream: Stream, start: int, stop: int) -> int:
        if start >= stop:
            return 0
        return sum(min(c.stop, stop) - max(c.start, start) for c in stream.chunks.overlapping(start, stop))

    def trim(self, stream: Stream, position: int) -> None:
        """Take a stream's steps before `position` out of the FIFO."""
        start = stream.first
        if position <= start:
            return
        self.steps -= self.count_stored(stream, start, position)
        stream.first = self._first_stored(stream, position)
        self.unlogged.add(stream)
        self._release(stream, start, position, IN_FIFO)
        if self.online is not None:
            self.online.note_eviction(stream.number, stream.first)

    def _release(self, stream: Stream, start: int, stop: int, holder: int) -> None:
        self.index.change(stream.number, start, stop, remove=holder)
        self.drop_unheld(stream, start, stop)

    def drop_unheld(self, stream: Stream, start: int, stop: int) -> None:
        unheld = [
            chunk
            for chunk in stream.chunks.overlapping(start, stop)
            if chunk.stop <= stream.first
            and (self.reservoir is None or not self.index.count_held(stream.number, chunk.start, chunk.stop))
        ]
        if unheld:
            self._remove_chunks(stream, unheld)
            self.dropped += unheld

    def _remove_chunks(self, stream: Stream, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.dropped, chunk.growing = True, False
            self.chunk_count -= 1
            self.chunk_steps -= chunk.stop - chunk.start
            self.recount(chunk)
        stream.chunks = stream.chunks.without(chunks)
        if not stream.chunks:
            self.emptied.add(stream)

    def lose(self, chunk: Chunk) -> int:
        """Remove a damaged chunk, leaving a gap, and return how many steps that cost."""
        stream = self.streams[chunk.name.stream]
        lost = self.index.count_held(stream.number, chunk.start, chunk.stop)
        self.steps -= max(0, chunk.stop - max(chunk.start, stream.first))
        self.index.change(stream.number, chunk.start, chunk.stop, remove=HELD)
        self._remove_chunks(stream, [chunk])
        stream.first = self._first_stored(stream, stream.first)
        if self.online is not None:
            self.online.note_eviction(stream.number, stream.first)
        return lost

    # The reservoir

    def _splice_start(self, position: int) -> int:
        assert self.reservoir is not None
        return position - position % self.reservoir.settings.splice

    def _offer(self, stream: Stream, start: int) -> None:
        assert self.reservoir is not None
        stop = start + self.reservoir.settings.splice
        splice: Splice = stream.number, start
        whole = self.index.count_held(stream.number, start, stop) == stop - start
        leaving = self.reservoir.offer(splice) if whole else splice
        if leaving != splice:
            self.index.change(stream.number, start, stop, add=IN_RESERVOIR)
            if leaving and (owner := self.streams.get(leaving[0])):
                self._release(owner, leaving[1], leaving[1] + stop - start, IN_RESERVOIR)
        self._release(stream, start, stop, AWAITING_OFFER)

    def evicted_ranges(self) -> Iterator[Barred]:
        """Every range of a stream that is gone from both the FIFO and the reservoir."""
        kept: dict[int, list[tuple[int, int]]] = {}
        if self.reservoir is not None:
            size = self.reservoir.settings.splice
            for number, start in self.reservoir.splices():
                kept.setdefault(number, []).append((start, start + size))
        for stream in self.streams.values():
            awaits_offer = self.reservoir is not None and not stream.closed
            rest = min(stream.first, self._splice_start(stream.next)) if awaits_offer else stream.first
            reached = 0
            for start, stop in [*kept.get(stream.number, ()), (rest, stream.next)]:
                if reached < min(start, rest):
                    yield Barred(stream.number, stream.tag, reached, min(start, rest))
                reached = stop

    def choose_long_term(
        self, settings: Reservoir | None, table_id: int, threshold: int, barred: Iterable[Barred] = ()
    ) -> None:
        """Fill the reservoir anew from every step that is held now, and let go of what is left over."""
        self.reservoir = SpliceSample(settings, table_id, threshold, self.shards) if settings else None
        for number, tag, low, high in barred:
            if (owner := self.streams.get(number)) and owner.tag == tag:
                for chunk in owner.chunks.overlapping(low, high):
                    self.index.change(
                        number, max(low, chunk.start), min(high, chunk.stop), remove=AWAITING_OFFER
                    )
        for stream in self.streams.values():
            for start, stop in spans_of(stream.chunks):
                self.index.change(stream.number, start, stop, add=AWAITING_OFFER, remove=IN_RESERVOIR)
        for stream in self.streams.values():
            unfinished = stream.next if settings is None or stream.closed else self._splice_start(stream.next)
            for start, stop in spans_of(stream.chunks):
                if settings:
                    first = -(-start // settings.splice) * settings.splice
                    for splice in range(first, stop - settings.splice + 1, settings.splice):
                        self._offer(stream, splice)
                self._release(stream, start, min(stop, unfinished), AWAITING_OFFER)
