"""Carries an Append call over Write calls, for a server of release 0.1."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from replaysvc import codec
from replaysvc.client.transport.base import Call, Reply, Transport
from replaysvc.codec import Bytes, many
from replaysvc.core import ranges, stream_keys
from replaysvc.core.errors import Closed
from replaysvc.core.schema import Array
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb

_Sending = dict[int, tuple[pb.WriteRequest, list[Bytes]]]  # by stream


@dataclass
class _Stream:
    call: Call
    accepted: int = 0
    # The requests whose steps in this stream are not durable yet: (number, position reached).
    unsynced: deque[tuple[int, int]] = field(default_factory=deque)


class WriteCalls(Call):
    """Such a server needs a call for each stream, and orders the steps of different streams as they come."""

    def __init__(self, server: Transport) -> None:
        self._server = server
        self._requests: deque[Reply] = deque()
        self._first: pb.AppendRequest | None = None
        self._calls: set[Call] = set()
        self._streams: dict[int, _Stream] = {}
        self._unsynced: set[int] = set()
        self._count = self._window = 0
        self._closed = False

    def send(self, request: pb.AppendRequest, payload: Sequence[Bytes] = ()) -> None:
        self._requests.append((request, payload))

    def close(self) -> None:
        self._closed = True
        for call in list(self._calls):
            call.close()

    def receive(self) -> Reply:
        request, payload = self._requests.popleft()
        self._first = self._first or request
        self._count += 1
        reply = pb.AppendReply()
        if request.open:
            self._open(request.open, reply)
        for number in self._held(request.release):
            self._drop(number)
        complete = True
        if payload:
            allowance = request.allowance if request.HasField("allowance") else None
            reply.taken, complete = self._append(payload, allowance)
        closing = self._held(request.close) if complete else []
        syncing = list(self._unsynced) if request.sync or request.settle else []
        if request.settle and not syncing and not closing:
            syncing = list(self._streams)[:1]
        self._exchange_all(
            {number: (pb.WriteRequest(sync=True, settle=request.settle), []) for number in syncing}
            | {number: (pb.WriteRequest(close=True), []) for number in closing}
        )
        for number in closing:
            self._drop(number)
        reply.durable = min(
            (self._streams[n].unsynced[0][0] - 1 for n in self._unsynced), default=self._count
        )
        reply.window = self._window
        return reply, ()

    def _held(self, ids: bytes) -> list[int]:
        return [number for number in np.frombuffer(ids, "<u4").tolist() if number in self._streams]

    def _drop(self, number: int) -> None:
        call = self._streams.pop(number).call
        self._unsynced.discard(number)
        self._calls.discard(call)
        call.close()

    def _open(self, openings: Sequence[pb.OpenStreams], reply: pb.AppendReply) -> None:
        replies = [self._open_one(some, n) for some in openings for n in range(len(some.positions) // 8)]
        if replies:
            reply.info.CopyFrom(replies[-1].info)
        else:
            assert self._first is not None
            # The exchange fails if the server has restarted, so that the description is of the same table.
            self._exchange_all({number: (pb.WriteRequest(), []) for number in list(self._streams)[:1]})
            reply.info.CopyFrom(
                self._server.ask("DescribeTable", pb.TableRequest(table=self._first.table), 2)
            )
        reply.streams = np.array([one.stream for one in replies], "<u4").tobytes()
        reply.positions = np.array([one.accepted for one in replies], "<i8").tobytes()
        reply.missing = np.array([one.missing for one in replies], "<i8").tobytes()

    def _open_one(self, opening: pb.OpenStreams, index: int) -> pb.WriteReply:
        assert self._first is not None
        worker = wire.worker_from_wire(opening.worker)
        if opening.environments:
            worker = f"{worker}/{np.frombuffer(opening.environments, '<i4')[index]}"
        one = pb.OpenStream(
            table=self._first.table,
            table_id=self._first.table_id,
            token=opening.tokens[index * stream_keys.SIZE : (index + 1) * stream_keys.SIZE],
            worker=wire.worker_to_wire(worker),
            position=int(np.frombuffer(opening.positions, "<i8")[index]),
            unlimited=self._first.unlimited,
        )
        call = self._server.start("Write")
        self._calls.add(call)
        if self._closed:
            self.close()
            raise Closed("The call was cancelled.")
        reply: pb.WriteReply = call.exchange(pb.WriteRequest(open=one))[0]
        self._streams[reply.stream] = _Stream(call)
        self._note(reply)
        return reply

    def _append(self, payload: Sequence[Bytes], allowance: int | None) -> tuple[int, bool]:
        """Return how many steps the table has, in their order of arrival, and whether that is all."""
        numbers, starts = np.frombuffer(payload[0], "<u4"), np.frombuffer(payload[1], "<i8")
        parts = many.split(payload[4], np.frombuffer(payload[3], "<u4").astype(np.int64))
        counts = np.array(list(map(codec.rows_in, parts[: len(numbers)])))
        sending: _Sending = {}
        for block, (number, start) in enumerate(zip(numbers.tolist(), starts.tolist(), strict=True)):
            if number not in sending:
                sending[number] = pb.WriteRequest(start=start), []
            sending[number][0].block_starts.append(start)
            sending[number][1].extend(parts[block :: len(numbers)])
        order = np.frombuffer(payload[2], "<u4").argsort() if len(payload[2]) else slice(None)
        owners, positions = numbers.repeat(counts)[order], ranges.spread(starts, counts)[order]

        def lacking() -> Array:
            accepted = np.array([self._streams[number].accepted for number in numbers.tolist()])
            return (positions >= accepted.repeat(counts)[order]).nonzero()[0]

        if allowance is not None:
            allowed = owners[lacking()[:allowance]]
            for number, (request, _) in sending.items():
                request.allowance = int((allowed == number).sum())
            # A stream with no allowance would wait at the server, and hold up those that have one.
            sending = {number: one for number, one in sending.items() if one[0].allowance} or sending
        self._exchange_all(sending)
        left = lacking()
        return (int(left[0]), False) if len(left) else (len(positions), True)

    def _exchange_all(self, sending: _Sending) -> None:
        """All are sent before any is awaited, so that they share their waits and syncs."""
        for number, (request, parts) in sending.items():
            self._streams[number].call.send(request, parts)
        for number in sending:
            self._note(self._streams[number].call.receive()[0])

    def _note(self, reply: pb.WriteReply) -> None:
        stream = self._streams[reply.stream]
        if reply.accepted > stream.accepted:
            stream.unsynced.append((self._count, reply.accepted))
        stream.accepted, self._window = reply.accepted, reply.window
        while stream.unsynced and stream.unsynced[0][1] <= reply.durable:
            stream.unsynced.popleft()
        if stream.unsynced:
            self._unsynced.add(reply.stream)
        else:
            self._unsynced.discard(reply.stream)
