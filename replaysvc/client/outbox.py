"""A writer's steps, from `add` until the server says that they are durable."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from replaysvc import limits, tokens, wire
from replaysvc.client.description import Description
from replaysvc.client.packer import Packer
from replaysvc.client.sender import Sender, renewed
from replaysvc.client.transport import Transport
from replaysvc.errors import Closed, ReplayError, Unavailable, WriteTimeout, quoted
from replaysvc.schema import Array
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
    size: int


class Outbox(Sender):
    """Positions: durable <= accepted <= packed <= packed + the packer's rows.

    Blocks are kept until they are durable. After a reconnect the server says what it has,
    and sending resumes there, which gives no gap and no duplicate.
    """

    def __init__(
        self,
        transport: Transport,
        table: str,
        worker: int | str,
        *,
        token: bytes | None = None,
        unlimited: bool = False,
    ) -> None:
        super().__init__(transport, f"The writer of worker {quoted(worker)}")
        self._opening = pb.OpenStream(
            table=table,
            token=token or os.urandom(tokens.SIZE),
            worker=wire.worker_to_wire(worker),
            unlimited=unlimited,
        )
        self.description: Description | None = None
        self.stream = 0
        self._packer: Packer | None = None
        self._unsent: deque[_Block] = deque()
        self._unsynced: deque[_Block] = deque()
        self._unsent_bytes = self._unsynced_bytes = 0
        self._durable = self._accepted = self._packed = self._block_end = 0
        self._window: float = math.inf
        self._send_at = self._sync_at = math.inf
        self._flush_to = self._flushed = 0
        self._held_back = self._closing = self._stream_closed = False

    def open(self, timeout: float) -> Description:
        self._thread.start()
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
        assert self.description is not None
        return self.description

    @property
    def position(self) -> int:
        return self._packed + (self._packer.rows if self._packer else 0)

    def use_fields(self, description: Description) -> None:
        with self.lock:
            if self._packer is None:
                schema, settings = description.schema, description.settings
                self._grid = settings.grid(schema)
                self._block_end = self._grid.block_end(self._packed)
                self._packer = Packer(schema, settings.mutable_columns(schema))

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
            and self._unsent_bytes + self._unsynced_bytes < _HELD_BYTES
            and self.position - self._accepted < self._window
            and (self._failure is None or isinstance(self._failure, Unavailable))
        )

    def _wait_for_room(self, timeout: float) -> None:
        self.check_usable()
        self._send_at = 0
        self._wait(lambda: self._has_room() or self._closing, timeout, "take more steps")
        self.check_usable()

    def add(self, step: Mapping[str, Any], timeout: float) -> None:
        self._check_process()
        with self.lock:
            if not self._has_room():
                self._wait_for_room(timeout)
            assert self._packer is not None
            self._packer.add(step)
            self._added()

    def extend(self, arrays: Mapping[str, Array], count: int, timeout: float) -> None:
        """All of the steps are taken, or none."""
        self.check_usable()
        with self.lock:
            assert self._packer is not None
            done, patient = 0, True
            while done < count:
                try:
                    if patient and not self._has_room():
                        self._wait_for_room(timeout)
                except ReplayError:
                    if not done or self.stopped or self._closing:
                        raise
                    patient = False  # the next call reports it
                some = min(count - done, self._block_end - self.position)
                self._packer.add_many(arrays, done, some)
                self._added()
                done += some

    def _added(self) -> None:
        if self._send_at == math.inf:
            self._send_at = time.monotonic() + _LINGER_SECONDS
            self._changed.notify_all()
        if self.position == self._block_end:
            self._pack()
            if self._unsent_bytes >= _SEND_BYTES:
                self._changed.notify_all()

    def _pack(self) -> None:
        if self._packer is not None and self._packer.rows:
            parts, stop = self._packer.pack(), self.position
            block = _Block(self._packed, stop, parts, sum(map(len, parts)) + _BLOCK_OVERHEAD)
            self._unsent.append(block)
            self._packed, self._packer.rows, self._block_end = stop, 0, self._grid.block_end(stop)
            self._unsent_bytes += block.size

    def flush(self, timeout: float) -> None:
        self._check_process()
        with self.lock:
            target = self._flush_to = self.position
            self._wait(lambda: self._flushed >= target, timeout, "make its steps durable")

    def wait_until_accepted(self, timeout: float) -> None:
        """Or until the table holds the rest back, since it may take the caller's sample to let them in."""
        self.check_usable()
        with self.lock:
            target = self.position
            if self._accepted < target:
                self._send_at = 0
                self._wait(lambda: self._accepted >= target or self._held_back, timeout, "deliver its steps")

    def finish(self, timeout: float) -> None:
        with self.lock:
            while self._flushed < self.position:
                self.flush(timeout)
            # The steps are safe. If the stream stays open, the server closes it in the end.
            self._closing = True
            with contextlib.suppress(ReplayError):
                self._wait(lambda: self._stream_closed, min(timeout, _CLOSE_SECONDS), "close its stream")
        self.stop()
        self._thread.join(_CLOSE_SECONDS)

    def abandon(self) -> None:
        """Its writer is gone: finish in the background."""
        if os.getpid() == self.pid:
            with self.lock:
                self._flush_to, self._closing = self.position, True
                self._changed.notify_all()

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
        reply, _ = call.exchange(request, [part for block in blocks for part in block.parts])
        with self.lock:
            self._note(reply)
            self._failure, self._held_back = None, bool(reply.window) and reply.accepted < end
            if request.settle and reply.accepted >= end:
                self._flushed = reply.durable
            self._stream_closed = request.close
        if request.close:
            self.stop()

    def _connect(self) -> None:
        self._call = self._transport.start("Write")
        self._opening.position = self._durable
        reply, _ = self._call.exchange(pb.WriteRequest(open=self._opening))
        with self.lock:
            if self.description is None:
                # Only a stream that was opened again by its token starts beyond 0.
                self._packed = self._flush_to = self._flushed = reply.accepted
                self._opening.table_id = reply.info.table_id
                self.description = Description(reply.info)
            self._unsent.extendleft(reversed(self._unsynced))
            self._unsynced.clear()
            self._unsent_bytes += self._unsynced_bytes
            self._unsynced_bytes = 0
            self.stream = reply.stream
            self._note(reply)
            self._send_at = 0 if self._accepted < self.position else math.inf
            if self._durable == self.position:
                self._failure = None

    def _next_request(self) -> pb.WriteRequest | None:
        """Wait until there is a reason to send."""
        while not self.stopped:
            now = time.monotonic()
            if self._flushed < self._flush_to or now >= self._send_at:
                self._pack()
                self._send_at = math.inf
            elif self._closing:
                return pb.WriteRequest(close=True)
            elif now < self._sync_at and self._unsent_bytes < _SEND_BYTES and self._failure is None:
                self._changed.wait(min(self._send_at, self._sync_at, now + 3600) - now)
                continue
            return pb.WriteRequest(sync=now >= self._sync_at or self._unsynced_bytes >= _HELD_BYTES // 2)
        return None

    def _take_blocks(self) -> list[_Block]:
        step_bytes = self._packer.schema.step_bytes if self._packer else 0
        max_steps = min(
            limits.REQUEST_STEPS // 2, limits.REQUEST_BYTES // 2 // max(1, step_bytes), 8 * self._window
        )
        blocks: list[_Block] = []
        size = 0
        for block in self._unsent:
            size += block.size
            if blocks and (size > _REQUEST_BYTES or block.stop - blocks[0].start > max_steps):
                self._send_at = 0
                break
            blocks.append(block)
        return blocks

    def _note(self, reply: pb.WriteReply) -> None:
        advanced = reply.durable > self._durable
        self._accepted, self._durable = reply.accepted, max(self._durable, reply.durable)
        self._window = reply.window or math.inf
        while self._unsent and self._unsent[0].stop <= self._accepted:
            self._unsynced.append(block := self._unsent.popleft())
            self._unsent_bytes -= block.size
            self._unsynced_bytes += block.size
        while self._unsynced and self._unsynced[0].stop <= self._durable:
            self._unsynced_bytes -= self._unsynced.popleft().size
        if self._unsent and reply.window:
            self._send_at = 0  # held back: ask again, and wait at the server
        if self._durable >= self._accepted:
            self._sync_at = math.inf
        elif advanced or self._sync_at == math.inf:
            self._sync_at = time.monotonic() + _SYNC_SECONDS
        self._changed.notify_all()
