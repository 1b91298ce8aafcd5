"""Sends a writer's outbox, and makes the writer wait while it is too far ahead."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from replaysvc.client.description import Description
from replaysvc.client.transport.base import Call, Transport
from replaysvc.client.write.outbox import Outbox, PackedBlock
from replaysvc.client.write.sender import Sender, renewed
from replaysvc.client.write.stream_opener import StreamOpener
from replaysvc.core import limits
from replaysvc.core.errors import Closed, ReplayError, Unavailable, WriteTimeout, quoted
from replaysvc.core.interrupts import holding, holding_shared, shield
from replaysvc.core.retry import Deadline
from replaysvc.core.schema import Array, Schema
from replaysvc.v1 import replay_pb2 as pb

_LINGER_SECONDS = 0.03  # a step waits this long for company, since a message costs more than a step
_SYNC_SECONDS = 0.5
_SEND_BYTES = 512 << 10
_REQUEST_BYTES = 2 << 20
_HELD_BYTES = 16 << 20
_CLOSE_SECONDS = 5


class StreamSender(Sender):
    """After a reconnect the server says what it has, and sending resumes there: no gap and no duplicate."""

    def __init__(
        self, transport: Transport, table: str, worker: int | str, *, key: bytes | None = None
    ) -> None:
        super().__init__(transport, f"The writer of worker {quoted(worker)}")
        self.table = table
        self._opener = StreamOpener(transport, table, worker, key)
        self.description: Description | None = None
        self.stream = 0
        self.outbox = Outbox()
        self._queue_limit: float = math.inf  # the steps that may wait to be accepted, as the server paces it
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
        return self.outbox.durable < self.outbox.position

    @property
    def stuck(self) -> bool:
        return super().stuck or self._held_back

    @property
    def unaccepted(self) -> int:
        """The steps that it has taken and that cannot be sampled yet."""
        return self.outbox.position - self.outbox.accepted

    @shield
    def use_fields(self, description: Description) -> Schema:
        with self.lock:
            return self.outbox.use_fields(description.schema, description.settings)

    # The caller's side

    def _check_process(self) -> None:
        """Refuse a forked child. Call it before taking the lock, which the fork may have copied as held."""
        if not self.owner.is_this_process:
            raise Closed("A writer cannot be used after a fork. Open one in each process.")

    def check_usable(self) -> None:
        self._check_process()
        if self._fatal is not None:
            raise renewed(self._fatal)
        if self._closing:
            raise Closed(f"{self._label} is closed.")

    def _has_room(self) -> bool:
        """Whether it can take a step. It cannot once it is closing, or one could follow the last flush."""
        return (
            not self._closing
            and self._fatal is None
            and self.outbox.held_bytes < _HELD_BYTES
            and self.outbox.position - self.outbox.accepted < self._queue_limit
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
        self._expect_steps()
        self.outbox.add(step)
        return True

    def _expect_steps(self) -> None:
        """Set the time by which to send them. The thread is woken first, in case an interrupt follows."""
        if self._send_at == math.inf:
            self._changed.notify_all()
            self._send_at = time.monotonic() + _LINGER_SECONDS
        if self.outbox.start_block_if_full() and self.outbox.unsent_bytes >= _SEND_BYTES:
            self._changed.notify_all()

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
        done, patient = 0, True
        while done < count:
            try:
                if patient and not self._has_room():
                    self._wait_for(self._has_room, timeout)
            except (ReplayError, KeyboardInterrupt):
                if self.stopped or self._closing:
                    raise
                patient = False  # some are taken, so the rest must be, with or without room
            self._expect_steps()
            done += self.outbox.add_some(arrays, done, count)

    @shield
    def flush(self, timeout: float) -> None:
        self._check_process()
        with self.lock:
            target = self._flush_to = self.outbox.position
            self._wait(lambda: self._flushed >= target, timeout, "make its steps durable")

    @shield
    def wait_until_accepted(self, timeout: float) -> None:
        """Also returns if the table holds steps back, since only the caller's sample may let them in."""
        self._check_process()
        with self.lock:
            target = self.outbox.position
            if self.outbox.accepted < target:
                self._send_at = 0
                self._wait(
                    lambda: self.outbox.accepted >= target or self._held_back, timeout, "deliver its steps"
                )

    @shield
    def finish(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        with self.lock:
            while self._flushed < self.outbox.position:
                self.flush(deadline.left)
            # The steps are safe. If the stream stays open, the server closes it in the end.
            self._closing, deadline = True, Deadline(min(deadline.left, _CLOSE_SECONDS))
            with contextlib.suppress(ReplayError):
                self._wait(lambda: self._stream_closed, deadline.left, "close its stream")
        self.stop()
        self._thread.join(deadline.left)

    def abandon(self) -> None:
        """Its writer is gone: finish in the background."""
        if self.owner.is_this_process:
            holding(self.lock, self._begin_closing)

    def _begin_closing(self) -> None:
        self._changed.notify_all()
        self._flush_to, self._closing = self.outbox.position, True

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
            end = blocks[-1].stop if blocks else self.outbox.accepted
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

    def _payload(self, request: pb.WriteRequest, blocks: list[PackedBlock]) -> list[bytes]:
        if not blocks:
            return []
        assert self.outbox.packer is not None
        schema = self.outbox.packer.schema
        if other := self._opener.repacker(schema):
            return [part for block in blocks for parts in other.repack(block.parts, schema) for part in parts]
        request.block_starts.extend(block.start for block in blocks)
        return [part for block in blocks for part in block.parts]

    def _new_call(self) -> Call:
        self._hang_up()
        self._call = self._transport.start("Write")
        return self._call

    def _connect(self) -> None:
        reply = self._opener.open(self._new_call, self.outbox.durable, lost_server=self._lost_server)
        with self.lock:
            if self.description is None:
                # Only a stream that was opened again by its key starts beyond 0.
                self.outbox = Outbox(reply.accepted)
                self._flush_to = self._flushed = reply.accepted
            self.description, self.stream = self._opener.table, reply.stream
            self._note(reply)
            self._send_at = 0 if self.outbox.accepted < self.outbox.position else math.inf
            if self.outbox.durable == self.outbox.position:
                self._failure = None

    def _next_request(self) -> pb.WriteRequest | None:
        """Wait until there is a reason to send."""
        while not self.stopped:
            now, unsent_bytes = time.monotonic(), self.outbox.unsent_bytes
            if self._flushed < self._flush_to or now >= self._send_at:
                self.outbox.pack()
                self._send_at = math.inf
            elif self._closing:
                return pb.WriteRequest(close=True)
            elif now < self._sync_at and unsent_bytes < _SEND_BYTES and self._failure is None:
                self._changed.wait(min(self._send_at, self._sync_at, now + 3600) - now)
                continue
            unsynced_bytes = self.outbox.held_bytes - self.outbox.unsent_bytes
            return pb.WriteRequest(sync=now >= self._sync_at or unsynced_bytes >= _HELD_BYTES // 2)
        return None

    def _take_blocks(self) -> list[PackedBlock]:
        step_bytes = self.outbox.packer.schema.step_bytes if self.outbox.packer else 0
        max_steps = min(
            limits.REQUEST_STEPS // 2, limits.REQUEST_BYTES // 2 // max(1, step_bytes), 8 * self._queue_limit
        )
        blocks, more = self.outbox.unsent(_REQUEST_BYTES, max_steps)
        if more:
            self._send_at = 0
        return blocks

    def _note(self, reply: pb.WriteReply) -> None:
        advanced = reply.durable > self.outbox.durable
        self.outbox.acknowledge(reply.accepted, reply.durable)
        self._queue_limit = reply.window or math.inf
        if self.outbox.unsent_bytes and reply.window:
            self._send_at = 0  # held back: ask again, and wait at the server
        if self.outbox.durable >= self.outbox.accepted:
            self._sync_at = math.inf
        elif advanced or self._sync_at == math.inf:
            self._sync_at = time.monotonic() + _SYNC_SECONDS
        self._changed.notify_all()
