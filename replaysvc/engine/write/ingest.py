"""Takes one writer's blocks into a table: check, admit, log, index."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from replaysvc import codec
from replaysvc.codec import Bytes, Run
from replaysvc.core import limits, stream_keys
from replaysvc.core.errors import Closed, InvalidRequest, quoted
from replaysvc.core.rate_limit import queue_limit
from replaysvc.core.retry import Deadline
from replaysvc.core.schema import EPISODE_FLAGS, Array, Column, Schema
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.table import budget
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.streams import Stream
from replaysvc.engine.table.waiting import Caller, Waiter
from replaysvc.sampling.index import FIRST, LAST
from replaysvc.storage import journal
from replaysvc.storage.block import MARK, Block, merge
from replaysvc.storage.chunk import OpenBlocks
from replaysvc.storage.directory import ChunkName

_WAIT_SECONDS = 0.5  # a held-back writer is answered after this, so that it learns what is durable
_FLAG_BITS = dict(zip(EPISODE_FLAGS, (FIRST, LAST, LAST), strict=True))


class Incoming(NamedTuple):
    """A checked block that has no arrivals yet."""

    start: int
    parts: Sequence[Bytes]
    flags: Array

    @property
    def stop(self) -> int:
        return self.start + len(self.flags)

    def cut(self, start: int, stop: int, schema: Schema) -> "Incoming":
        if (start, stop) == (self.start, self.stop):
            return self
        skip, take = start - self.start, stop - start
        parts = [codec.cut(self.parts[column.index], column, skip, take) for column in schema.columns]
        return Incoming(start, parts, self.flags[skip : skip + take])


def check_parts(parts: Sequence[Bytes], columns: Sequence[Column], schema: Schema) -> list[int]:
    """Check groups of one part for each column, and return the rows of each group."""
    width = len(columns)
    if len(parts) % width:
        raise InvalidRequest(f"{len(parts)} parts do not make groups of {width}.")
    try:
        counts = [codec.rows_in(part) for part in parts[::width]]
        if not all(1 <= rows <= schema.block_steps for rows in counts):
            raise InvalidRequest(f"A part must have from 1 to {schema.block_steps} rows.")
        steps, step_bytes = sum(counts), sum(column.row_bytes for column in columns)
        if steps > limits.REQUEST_STEPS or (len(counts) > 1 and steps * step_bytes > limits.REQUEST_BYTES):
            raise InvalidRequest(
                f"One request holds {steps} steps of {step_bytes} bytes; the limits are "
                f"{limits.REQUEST_STEPS} steps and {limits.REQUEST_BYTES} bytes."
            )
        for number, part in enumerate(parts):
            codec.verify(part, columns[number % width].row_bytes, counts[number // width])
    except codec.BadPart as error:
        raise InvalidRequest(f"A part was refused, and nothing was stored: {error}.") from None
    return counts


def _episode_flags(parts: Sequence[Bytes], steps: int, schema: Schema) -> Array:
    flags = np.zeros(steps, np.uint8)
    decoded: dict[int, Array] = {}
    for field in schema.episode_flags:
        if field.column not in decoded:
            run = Run(b"".join(parts[field.column :: len(schema.columns)]), 0, steps)
            decoded[field.column] = codec.decode([run], schema.columns[field.column].row_bytes)
        rows = decoded[field.column]
        if field.nbytes == 1:
            values = rows[:, field.offset]
        elif field.dtype_name == "bfloat16":
            values = rows[:, field.offset : field.offset + 2].view(np.float16)
        else:
            values = field.view(rows)
        flags[values.reshape(-1) != 0] |= _FLAG_BITS[field.name]
    return flags


class StreamWriter:
    """One connection to a stream. Only the one that is the stream's `writer` may append, under the mutex.

    A later connection with the same key takes the stream over.
    """

    def __init__(
        self,
        state: TableState,
        maintainer: Maintainer,
        key: bytes,
        worker: int | str,
        position: int,
        unlimited: bool,
    ) -> None:
        if len(key) != stream_keys.SIZE:
            raise InvalidRequest(f"A stream's token must have {stream_keys.SIZE} bytes, not {len(key)}.")
        if isinstance(worker, str):
            limits.check_name("worker id", worker)
        limits.check_int("A stream's position", position, 0, limits.STREAM_STEPS)
        self._state = state
        self._maintainer = maintainer
        self._unlimited = unlimited
        self._allowed_until: int | None = None  # a position, set by a client that paces several shards
        maintainer.repair_log()
        with state.locks.mutex:
            state.check_open()
            contents = state.contents
            stream = contents.streams.by_key.get(key)
            # The steps that the writer saw durable, but that the table has lost.
            self.missing = max(0, position - (stream.next if stream else 0))
            if stream is None:
                if len(contents.streams) >= limits.STREAMS or contents.streams.next_number >= (1 << 31) - 1:
                    raise InvalidRequest(
                        f"The {state.label} has {len(contents.streams)} streams; the limit is "
                        f"{limits.STREAMS}. Keep one writer for many episodes."
                    )
                stream = Stream(contents.streams.next_number, key, worker, first=position, next=position)
                state.log.append([journal.streams_entry([stream.record()])])
            with state.locks.writing():
                contents.streams.add(stream)
                if stream.closed:
                    stream.closed = False
                    contents.streams.unlogged.add(stream)
                if position > stream.next:  # damage took steps that the writer no longer has
                    stream.stop_growing()
                    stream.first = position if stream.first == stream.next else stream.first
                    stream.next = position
                stream.writer, stream.last_active = self, time.time()
            self.stream = stream
            self._durable = position
            self._unsynced = deque([(state.log.appended, stream.next)])

    @property
    def durable(self) -> int:
        while self._unsynced and self._unsynced[0][0] <= self._state.log.synced:
            self._durable = self._unsynced.popleft()[1]
        return self._durable

    @property
    def queue_limit(self) -> int:
        """How many steps the writer may queue, or 0 for no limit."""
        room = self._paced_room()
        return 0 if room is None else queue_limit(room)

    def _paced_room(self) -> int | None:
        """The steps that a rate limit or a Fifo table lets in now, or None if nothing paces this writer."""
        state = self._state
        inserted = state.contents.index.next_arrival
        if state.meta.settings.selector.consumes:
            room = state.meta.settings.capacity - state.contents.steps
        elif (limiter := state.selection.limiter) is not None:
            room = (
                limiter.room(inserted)
                if self._allowed_until is None
                else self._allowed_until - self.stream.next
            )
        else:
            return None
        if self._unlimited:
            return None
        # A learner that waits gets the steps it needs regardless, or both sides would wait forever.
        return max([0, room, *(waiter.needs_arrivals - inserted for waiter in state.learners.waiters())])

    def append(
        self,
        start: int,
        parts: Sequence[Bytes],
        block_starts: Sequence[int],
        caller: Caller,
        allowance: int | None,
    ) -> bool:
        """Take as many of the steps as are let in within _WAIT_SECONDS, and return whether that was all."""
        state, stream = self._state, self.stream
        if start > stream.next:
            raise InvalidRequest(
                f"Steps were sent from position {start}, but the stream is at {stream.next}."
            )
        self._allowed_until = None if allowance is None else stream.next + allowance
        waiting = deque(self._check(start, parts, block_starts))
        state.resources.check_room(sum(map(len, parts)))
        self._maintainer.repair_log()
        deadline, waiter = Deadline(_WAIT_SECONDS), Waiter(f"worker {quoted(stream.worker)}")
        try:
            while waiting:
                seen = state.writers.signal.count
                if (why := self._admit(waiting)) is None:
                    state.learners.signal.notify()
                    self._merge_small_blocks()
                    if waiting and allowance is not None:
                        return (
                            False  # its allowance is used up, and only its client can ask the shards for more
                        )
                elif caller.gone or deadline.passed:
                    self._maintainer.raise_failure()
                    return False
                else:
                    state.writers.hold(waiter, why)
                    caller.wait(state.writers.signal, seen, deadline.left)
        finally:
            state.writers.leave(waiter)
        return True

    def _check(self, start: int, parts: Sequence[Bytes], block_starts: Sequence[int]) -> list[Incoming]:
        """Verify the blocks, drop what the stream has, and cut the rest to the grid."""
        schema = self._state.schema
        grid, width = self._state.meta.settings.grid(schema), len(schema.columns)
        counts = check_parts(parts, schema.columns, schema)
        if block_starts and list(block_starts) != list(accumulate(counts[:-1], initial=start)):
            raise InvalidRequest(
                f"The blocks sent from position {start} are not contiguous, so none was stored: "
                f"they start at {quoted(list(block_starts))}, and have {quoted(counts)} steps."
            )
        limits.check_int("A stream's length", start + sum(counts), 0, limits.STREAM_STEPS)
        flags = _episode_flags(parts, sum(counts), schema)
        if start == 0:
            flags[0] |= FIRST
        blocks, at = [], start
        for number, rows in enumerate(counts):
            sent = Incoming(at, parts[number * width : (number + 1) * width], flags[at - start :][:rows])
            position, at = max(at, self.stream.next), sent.stop
            while position < sent.stop:
                blocks.append(sent.cut(position, min(sent.stop, grid.block_end(position)), schema))
                position = blocks[-1].stop
        return blocks

    def _admit(self, waiting: deque[Incoming]) -> str | None:
        """Commit some blocks from the front, or say why none may enter."""
        state = self._state
        with state.locks.mutex:
            state.check_open()
            if self.stream.writer is not self:
                raise Closed("This stream was closed, or taken over by a newer connection of its writer.")
            if state.contents.chunks.open_bytes > budget.open_limit(state):
                state.work_due.set()
                return "the disk is behind"
            if state.meta.settings.selector.consumes:
                offered = waiting[-1].stop - waiting[0].start
                state.writer_needs_room = state.contents.steps + offered > state.meta.settings.capacity
            room = self._paced_room()
            if room == 0:
                return "the table is full" if state.meta.settings.selector.consumes else "the rate limit"
            room = limits.REQUEST_STEPS if room is None else room
            admitted = []
            while waiting and room:
                block = waiting.popleft()
                if block.stop - block.start > room:
                    waiting.appendleft(block.cut(block.start + room, block.stop, state.schema))
                    block = block.cut(block.start, block.start + room, state.schema)
                admitted.append(block)
                room -= block.stop - block.start
            self._commit(admitted)
        return None

    def _commit(self, admitted: list[Incoming]) -> None:
        state, stream, contents = self._state, self.stream, self._state.contents
        if admitted[0].start != stream.next:
            raise Closed("This stream was written to by another connection.")
        grid, priority = state.meta.settings.grid(state.schema), state.selection.new_priority
        limiter = None if self._unlimited else state.selection.limiter
        arrival = contents.index.next_arrival
        name = chunk.name if (chunk := stream.growing_chunk) else None
        planned, entries, earned = [], [], 0.0
        for start, parts, flags in admitted:
            marks = np.empty(len(flags), MARK)
            marks["arrival"], marks["flags"] = np.arange(arrival, arrival + len(flags)), flags
            block = Block(start, start + len(flags), tuple(map(bytes, parts)), marks.tobytes())
            name = name or ChunkName(stream.number, stream.tag, start, 0)
            full = block.stop >= grid.chunk_span(name.start)[1]
            credit = limiter.credit_for(arrival, len(flags)) if limiter else 0.0
            entries.append(journal.block_entry(name, block, priority, credit))
            planned.append((name, block, full))
            arrival, earned, name = arrival + len(flags), earned + credit, None if full else name
        # Logged first: if that fails, nothing has changed.
        state.log.append(entries)
        with state.locks.writing():
            for name, block, full in planned:
                contents.append(stream, name, block, priority, full=full)
            if limiter:
                limiter.balance += earned
            budget.evict(state)
        stream.last_active = time.time()
        self._unsynced.append((state.log.appended, stream.next))
        if any(full for *_, full in planned) or state.log.size > state.log.snapshot_size + budget.log_slack(
            state
        ):
            state.work_due.set()

    def _merge_small_blocks(self) -> None:
        """Once a cell of the grid is complete, recompress it as one block, outside the locks."""
        state = self._state
        chunk = self.stream.growing_chunk
        if chunk is None or not isinstance(body := chunk.body, OpenBlocks):
            return
        settings, schema = state.meta.settings, state.schema
        grid, blocks = settings.grid(schema), body.blocks
        end = len(blocks)
        while end and blocks[end - 1].stop != grid.block_end(blocks[end - 1].start):
            end -= 1
        # One block more than the grid has cells is not worth a recompression.
        if not end or end <= -(-(blocks[end - 1].stop - chunk.start) // schema.block_steps) + 1:
            return
        merged = merge(blocks[:end], schema, grid, settings.mutable_columns(schema))
        with state.locks.mutex:
            if chunk.body is body:
                chunk.body = OpenBlocks((*merged, *blocks[end:]))
                state.contents.chunks.recount(chunk)

    def close_stream(self) -> None:
        state = self._state
        with state.locks.changing():
            state.check_open()
            if self.stream.writer is self:
                state.contents.close_stream(self.stream)
                self.stream.writer = None
        state.learners.signal.notify()

    def disconnect(self) -> None:
        """The stream stays open for its writer to resume, but its open chunk is sealed."""
        with self._state.locks.mutex:
            if self.stream.writer is self:
                self.stream.writer, self.stream.last_active = None, time.time()
                self.stream.stop_growing()
        self._state.work_due.set()
