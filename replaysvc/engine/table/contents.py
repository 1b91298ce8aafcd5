"""What a table holds, and the four ways in which that changes: append, close, evict and lose."""

import numpy as np

from replaysvc.core import stream_keys
from replaysvc.core.locks import TableLocks, requires
from replaysvc.core.shape import Shape
from replaysvc.engine.table.chunks import Chunks
from replaysvc.engine.table.eviction_order import EvictionOrder
from replaysvc.engine.table.long_term import LongTerm
from replaysvc.engine.table.streams import Stream, Streams
from replaysvc.sampling.index import AWAITING_OFFER, HELD, IN_FIFO, StepIndex
from replaysvc.sampling.queue import OnlineQueue
from replaysvc.sampling.valid import longest_episode
from replaysvc.storage.block import MARK, Block
from replaysvc.storage.chunk import Chunk
from replaysvc.storage.directory import ChunkName


class Contents:
    """Its members always agree. The index marks IN_FIFO exactly the stored steps from each stream's `first`
    on, and `steps` counts them. Changes take both of the table's locks, and none touches the disk.
    """

    def __init__(self, locks: TableLocks) -> None:
        self.locks = locks
        self.index = StepIndex()
        self.streams = Streams(locks)
        self.chunks = Chunks(locks, self.index, self.streams)
        self.eviction_order = EvictionOrder(locks, self.index, self.streams)
        self.long_term = LongTerm(locks, self.index, self.streams, self.chunks)
        self.online: OnlineQueue | None = None
        self.steps = 0

    @requires("mutex", "write")
    def append(self, stream: Stream, name: ChunkName, block: Block, priority: float, *, full: bool) -> None:
        self.chunks.append(stream, name, block, full=full)
        marks = np.frombuffer(block.marks, MARK)
        holders = IN_FIFO if self.long_term.sample is None else IN_FIFO | AWAITING_OFFER
        self.index.put(stream.number, block.start, marks["arrival"], marks["flags"] | holders, priority)
        self.index.next_arrival += len(marks)
        self.steps += len(marks)
        if stream.first == stream.next:
            stream.first = block.start
        stream.next = block.stop
        self.eviction_order.enter(stream)
        if self.online is not None and not stream_keys.is_imported(stream.key):
            self.online.note_steps(stream.number, block.start, block.stop)
        self.long_term.offer_completed(stream, block.start, block.stop)

    @requires("mutex", "write")
    def close_stream(self, stream: Stream) -> None:
        self.long_term.give_up_unfinished(stream)
        stream.closed = True
        stream.stop_growing()
        for pending in (self.streams.unlogged, self.streams.emptied, self.streams.newly_closed):
            pending.add(stream)

    def evict(self, capacity: int, max_bytes: int | None) -> None:
        """Remove the oldest steps from the FIFO until both bounds hold."""
        while self.steps > capacity:
            self._evict_oldest(self.steps - capacity)
        while (
            max_bytes is not None
            and self.steps
            and self.chunks.file_bytes + self.chunks.open_bytes > max_bytes
        ):
            self._evict_oldest(1 + self.steps // 256)

    def _evict_oldest(self, at_most: int) -> None:
        order = self.eviction_order
        floor = order.earliest + at_most  # no two steps share an arrival, so at most `at_most` lie below it
        for _, stream in order.oldest_first(before=floor):
            self.trim(stream, order.first_from(stream, floor, at_most))
        self.index.oldest_arrival = max(self.index.oldest_arrival, min(floor, self.index.next_arrival))

    @requires("mutex", "write")
    def trim(self, stream: Stream, position: int) -> None:
        """Take a stream's steps before `position` out of the FIFO."""
        if (start := stream.first) < position:
            self.steps -= stream.count_stored(start, position)
            self._move_first(stream, position)
            self.streams.unlogged.add(stream)
            self.chunks.release(stream, start, position, IN_FIFO)

    @requires("mutex", "write")
    def lose(self, chunk: Chunk) -> int:
        """Remove a damaged chunk, leaving a gap, and return how many steps that cost."""
        stream = self.streams[chunk.name.stream]
        lost = self.index.count_held(stream.number, chunk.start, chunk.stop)
        self.steps -= max(0, chunk.stop - max(chunk.start, stream.first))
        self.index.change(stream.number, chunk.start, chunk.stop, remove=HELD)
        self.chunks.remove(stream, [chunk])
        self._move_first(stream, stream.first)
        return lost

    def _move_first(self, stream: Stream, position: int) -> None:
        stream.first = stream.first_stored(position)
        if self.online is not None:
            self.online.note_eviction(stream.number, stream.first)

    @requires("read")
    def longest(self, shape: Shape) -> int:
        """The steps of the longest stream, or of the longest episode if the shape must lie within one."""
        if shape.within_episode:
            return longest_episode(self.index)
        return max((stream.next - stream.first for stream in self.streams.values()), default=0)
