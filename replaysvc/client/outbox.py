"""A writer's steps, from `add` until the server says that they are durable."""

import contextlib
import math
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from replaysvc import limits
from replaysvc.client.description import Description
from replaysvc.client.interrupts import holding, holding_shared, shield
from replaysvc.client.packer import Packer
from replaysvc.client.sender import Sender, renewed
from replaysvc.client.stream_opener import StreamOpener
from replaysvc.client.transport import Call, Transport
from replaysvc.errors import Closed, ReplayError, Unavailable, WriteTimeout, quoted
from replaysvc.schema import Array, Schema
from replaysvc.v1 import replay_pb2 as pb

_LINGER_SECONDS = 0.03  # a step waits this long for company, since a message costs more than a step
_SYNC_SECONDS = 0.5
_SEND_BYTES = 512 << 10
_REQUEST_BYTES = 2 << 20
_HELD_BYTES = 16 << 20
_BLOCK_OVERHEAD = 400
_CLOSE_SECONDS = 5


class _Block(NamedTuple):
    start: int
    stop: int
    parts: list[bytes]
    total: int  # the bytes of all the stream's blocks up to and including this one


_STOP = attrgetter("stop")


class Outbox(Sender):
    """Positions: durable <= accepted <= the last block's stop <= `position`.

    Blocks are kept until they are durable. After a reconnect the server says what it has,
    and sending resumes there, which gives no gap and no duplicate.

    `add` runs on the caller's thread and may be interrupted at any line. So each of its changes is
    one statement: a step counts once `position` has passed it, and a block once it is in `_blocks`.
    """

    def __init__(
        self, transport: Transport, table: str, worker: int | str, *, token: bytes | None = None
    ) -> None:
        super().__init__(transport, f"The writer of worker {quoted(worker)}")
        self.table = table
        self._opener = StreamOpener(transport, table, worker, token)
        self.description: Description | None = None
        self.stream = 0
        self.position = 0
        self._packer: Packer | None = None
        self._cell = (0, 0)  # the positions that the packer's rows stand for
        self._blocks = [_Block(0, 0, [], 0)]  # the first is durable, and only marks where the rest begin
        self._durable = self._accepted = self._accepted_bytes = 0
        self._window: float = math.inf
        self._send_at = self._sync_at = math.inf
        self._flush_to = self._flushed = 0
        self._held_back = self._extending = self._closing = self._stream_closed = False

    def open(self, timeout: float) -> None:
        self._start()
        with self._changed:
            try:
                self._wait(lambda: self.description, timeout, "reach its table")
            except BaseException as error:
                self.stop()
                if isinstance(error, WriteTimeout):
                    raise renewed(
                        self._failure or Unavailable(f"{self._transport.name} did not answer.")
                    ) from None
                raise

    @property
    def unfinished(self) -> bool:
        return self._durable < self.position

    @property
    def unaccepted(self) -> int:
        """The steps that it has taken and that cannot be sampled yet."""
        return self.position - self._accepted

    def use_fields(self, description: Description) -> Schema:
        with self.lock:
            if self._packer is None:
                schema, settings = description.schema, description.settings
                self._grid = settings.grid(schema)
                self._packer = Packer(schema, settings.mutable_columns(schema))
            return self._packer.schema

    # The caller's side

    def _check_process(self) -> None:
        """Before the lock, which a fork may have copied while it was held."""
        if os.getpid() != self.pid:
            raise Closed("A writer cannot be used after a fork. Open one in each process.")

    def check_usable(self) -> None:
        self._check_process()
        if self._fatal is not None:
            raise renewed(self._fatal)
        if self._closing:
            raise Closed(f"{self._label} is closed.")

    def _has_room(self) -> bool:
        """Never once the stream is ending, so that a step cannot slip in behind the last flush."""
        return (
            not self._closing
            and self._fatal is None
            and self._blocks[-1].total - self._blocks[0].total < _HELD_BYTES
            and self.position - self._accepted < self._window
            and (self._failure is None or isinstance(self._failure, Unavailable))
        )

    def _can_take(self) -> bool:
        return self._has_room() and not self._extending

    @shield
    def _wait_for(self, room: Callable[[], bool], timeout: float) -> None:
        with self.lock:
            if not room():
                self.check_usable()
                self._send_at = 0
                self._wait(lambda: room() or self._closing, timeout, "take more steps")
                self.check_usable()

    def add(self, step: Mapping[str, Any], timeout: float) -> None:
        self._check_process()
        while not holding_shared(self.lock, self._try_add, step):
            self._wait_for(self._can_take, timeout)

    def _try_add(self, step: Mapping[str, Any]) -> bool:
        if self._extending or not self._has_room():
            return False
        assert self._packer is not None
        self._packer.write(self._next_row(), step)
        self.position += 1
        return True

    def _next_row(self) -> int:
        """Get ready for a step: pack a block that is full, and set the time by which to send."""
        self.given_at = now = time.monotonic()
        if self._send_at == math.inf:
            self._changed.notify_all()
            self._send_at = now + _LINGER_SECONDS
        if self.position >= self._cell[1]:
            self._pack()
            self._cell = self.position, self._grid.block_end(self.position)
            if self._blocks[-1].total - self._accepted_bytes >= _SEND_BYTES:
                self._changed.notify_all()
        return self.position - self._cell[0]

    @shield
    def extend(self, arrays: Mapping[str, Array], count: int, timeout: float) -> None:
        """All of the steps are taken, or none."""
        self.check_usable()
        with self.lock:
            self._wait_for(self._can_take, timeout)
            self._extending = True  # no other step may come between these while they wait for room
            try:
                self._take_all(arrays, count, timeout)
            finally:
                self._extending = False
                self._changed.notify_all()

    def _take_all(self, arrays: Mapping[str, Array], count: int, timeout: float) -> None:
        assert self._packer is not None
        done, patient = 0, True
        while done < count:
            try:
                if patient and not self._has_room():
                    self._wait_for(self._has_room, timeout)
            except (ReplayError, KeyboardInterrupt):
                if self.stopped or self._closing:
                    raise
                patient = False  # some are taken, so the rest must be, with or without room
            row = self._next_row()
            some = min(count - done, self._cell[1] - self.position)
            self._packer.write_many(row, arrays, done, some)
            self.position += some
            done += some

    def _pack(self) -> None:
        last, stop, origin = self._blocks[-1], self.position, self._cell[0]
        if self._packer is not None and last.stop < stop:
            parts = self._packer.pack(last.stop - origin, stop - origin)
            block = _Block(last.stop, stop, parts, last.total + sum(map(len, parts)) + _BLOCK_OVERHEAD)
            if self._blocks[-1].stop == block.start:  # or a signal handler has flushed these meanwhile
                self._blocks.append(block)

    @shield
    def flush(self, timeout: float) -> None:
        self._check_process()
        with self.lock:
            target = self._flush_to = self.position
            self._wait(lambda: self._flushed >= target, timeout, "make its steps durable")

    @shield
    def wait_until_accepted(self, timeout: float) -> None:
        """Or until the table holds the rest back, since it may take the caller's sample to let them in."""
        self._check_process()
        with self.lock:
            target = self.position
            if self._accepted < target:
                self._send_at = 0
                self._wait(lambda: self._accepted >= target or self._held_back, timeout, "deliver its steps")

    @shield
    def finish(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self.lock:
            while self._flushed < self.position:
                self.flush(timeout)
            # The steps are safe. If the stream stays open, the server closes it in the end.
            self._closing = True
            deadline = min(deadline, time.monotonic() + _CLOSE_SECONDS)
            with contextlib.suppress(ReplayError):
                self._wait(lambda: self._stream_closed, deadline - time.monotonic(), "close its stream")
        self.stop()
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def abandon(self) -> None:
        """Its writer is gone: finish in the background."""
        if os.getpid() == self.pid:
            holding(self.lock, self._begin_closing)

    def _begin_closing(self) -> None:
        self._changed.notify_all()
        self._flush_to, self._closing = self.position, True

    # The thread's side

    def _send_some(self) -> None:
        if self._call is None:
            self._connect()
        call = self._call
        assert call is not None
        with self.lock:
            request = self._next_request()
            if request is None:
                return
            blocks = self._take_blocks()
            end = blocks[-1].stop if blocks else self._accepted
            request.start = blocks[0].start if blocks else end
            request.settle = self._flushed < self._flush_to <= end
        reply, _ = call.exchange(request, self._payload(request, blocks))
        with self.lock:
            self._note(reply)
            self._failure, self._held_back = None, bool(reply.window) and reply.accepted < end
            self._lost_server = False
            if request.settle and reply.accepted >= end:
                self._flushed = reply.durable
            self._stream_closed = request.close
        if request.close:
            self.stop()

    def _payload(self, request: pb.WriteRequest, blocks: list[_Block]) -> list[bytes]:
        if not blocks:
            return []
        assert self._packer is not None
        schema = self._packer.schema
        if other := self._opener.repacker(schema):
            return [part for block in blocks for parts in other.repack(block.parts, schema) for part in parts]
        request.block_starts.extend(block.start for block in blocks)
        return [part for block in blocks for part in block.parts]

    def _new_call(self) -> Call:
        self._hang_up()
        self._call = self._transport.start("Write")
        return self._call

    def _connect(self) -> None:
        reply = self._opener.open(self._new_call, self._durable, lost_server=self._lost_server)
        with self.lock:
            if self.description is None:
                # Only a stream that was opened again by its token starts beyond 0.
                self.position = self._flush_to = self._flushed = reply.accepted
                self._blocks = [_Block(reply.accepted, reply.accepted, [], 0)]
            self.description, self.stream = self._opener.table, reply.stream
            self._note(reply)
            self._send_at = 0 if self._accepted < self.position else math.inf
            if self._durable == self.position:
                self._failure = None

    def _next_request(self) -> pb.WriteRequest | None:
        """Wait until there is a reason to send."""
        while not self.stopped:
            now, unsent_bytes = time.monotonic(), self._blocks[-1].total - self._accepted_bytes
            if self._flushed < self._flush_to or now >= self._send_at:
                self._pack()
                self._send_at = math.inf
            elif self._closing:
                return pb.WriteRequest(close=True)
            elif now < self._sync_at and unsent_bytes < _SEND_BYTES and self._failure is None:
                self._changed.wait(min(self._send_at, self._sync_at, now + 3600) - now)
                continue
            unsynced_bytes = self._accepted_bytes - self._blocks[0].total
            return pb.WriteRequest(sync=now >= self._sync_at or unsynced_bytes >= _HELD_BYTES // 2)
        return None

    def _last_before(self, position: int) -> int:
        """The index of the last block that lies wholly before `position`."""
        return max(0, bisect_right(self._blocks, position, key=_STOP) - 1)

    def _take_blocks(self) -> list[_Block]:
        step_bytes = self._packer.schema.step_bytes if self._packer else 0
        max_steps = min(
            limits.REQUEST_STEPS // 2, limits.REQUEST_BYTES // 2 // max(1, step_bytes), 8 * self._window
        )
        blocks: list[_Block] = []
        for block in islice(self._blocks, self._last_before(self._accepted) + 1, None):
            size = block.total - self._accepted_bytes
            if blocks and (size > _REQUEST_BYTES or block.stop - blocks[0].start > max_steps):
                self._send_at = 0
                break
            blocks.append(block)
        return blocks

    def _note(self, reply: pb.WriteReply) -> None:
        advanced = reply.durable > self._durable
        self._accepted, self._durable = reply.accepted, max(self._durable, reply.durable)
        self._window = reply.window or math.inf
        if done := self._last_before(self._durable):
            self._blocks[: done + 1] = [self._blocks[done]._replace(parts=[])]
        self._accepted_bytes = self._blocks[self._last_before(self._accepted)].total
        if self._accepted < self._blocks[-1].stop and reply.window:
            self._send_at = 0  # held back: ask again, and wait at the server
        if self._durable >= self._accepted:
            self._sync_at = math.inf
        elif advanced or self._sync_at == math.inf:
            self._sync_at = time.monotonic() + _SYNC_SECONDS
        self._changed.notify_all()
