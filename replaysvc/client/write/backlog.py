"""The parcels of one sender, from when a writer posts them until they are durable."""

from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from replaysvc.client.write.outbox import Outbox
from replaysvc.client.write.parcel import Parcel
from replaysvc.core import limits
from replaysvc.core.schema import Array

_REQUEST_BYTES = 2 << 20
_LOOK_AHEAD = 8192


class Load(NamedTuple):
    """What one request carries."""

    parcels: list[Parcel]  # as they are sent
    steps: int
    looked_at: int  # the waiting parcels among which they were found


NOTHING = Load([], 0, 0)


class Backlog:
    """Only its sender's thread uses it. An outbox's parcels never pass each other."""

    def __init__(self, members: Container[Outbox]) -> None:
        self._members = members
        self.waiting: deque[Parcel] = deque()
        self.waiting_bytes = 0
        self.unsynced: deque[tuple[int, list[Parcel]]] = deque()  # by the request that delivered them

    def add(self, parcel: Parcel) -> None:
        outbox = parcel.outbox
        if parcel.stop > outbox.queued:  # see Outbox.post
            if parcel.start != outbox.queued:
                raise AssertionError(f"steps from {parcel.start} follow those up to {outbox.queued}")
            outbox.queued = parcel.stop
            self.waiting.append(parcel)
            self.waiting_bytes += parcel.size

    def start_again(self) -> None:
        """For a new call: the server may have lost whatever was not durable."""
        while self.unsynced:
            self._put_back(self.unsynced.pop()[1])

    def _put_back(self, parcels: list[Parcel]) -> None:
        self.waiting.extendleft(reversed(parcels))
        self.waiting_bytes += sum(parcel.size for parcel in parcels)

    def next_load(self, max_steps: float, fit: Callable[[Parcel], Parcel]) -> Load:
        """The oldest parcel, and those behind it that can go in the same request."""
        parcels: list[Parcel] = []
        passed_over: set[Outbox] = set()
        steps = size = decoded = parts = looked_at = 0
        max_steps = min(max_steps, limits.REQUEST_STEPS)
        for parcel in self.waiting:
            if parcel.outbox in self._members and parcel.outbox not in passed_over:
                parcel = fit(parcel)
                blocks, count = parcel.blocks, parcel.stop - parcel.start
                if parcels and len(blocks.data) != len(parcels[0].blocks.data):
                    passed_over.add(parcel.outbox)
                else:
                    size += parcel.size
                    decoded += count * blocks.schema.step_bytes
                    parts += len(blocks.data) * len(blocks.positions) // 8
                    if parcels and (
                        size > _REQUEST_BYTES
                        or steps + count > max_steps
                        or decoded > limits.REQUEST_BYTES // 2
                        or parts > limits.PAYLOAD_PARTS
                    ):
                        break
                    parcels.append(parcel)
                    steps += count
            looked_at += 1
            if looked_at == _LOOK_AHEAD:
                break
        return Load(parcels, steps, looked_at)

    def note_taken(self, load: Load, taken: int, request: int) -> None:
        """A parcel that was taken in part is sent again whole, and the table skips what it has."""
        for parcel in load.parcels:
            if taken < parcel.stop - parcel.start:
                parcel.outbox.accepted = max(parcel.outbox.accepted, parcel.start + taken)
                break
            parcel.outbox.note_accepted(parcel)
            taken -= parcel.stop - parcel.start
        self._sift(load.looked_at, request)

    def note_reached(self, positions: Mapping[Outbox, Array], request: int) -> None:
        """Streams were opened again at these positions, so parcels that lie before them need not be sent."""
        for parcel in self.waiting:
            outbox = parcel.outbox
            if (
                outbox in positions
                and parcel.start == outbox.accepted
                and outbox.lies_before(parcel, positions[outbox])
            ):
                outbox.note_accepted(parcel)
        self._sift(len(self.waiting), request)

    def _sift(self, count: int, request: int) -> None:
        """Of the first waiting parcels, move on the accepted ones and drop those of stopped writers."""
        parcels = [self.waiting.popleft() for _ in range(count)]
        self.waiting_bytes -= sum(parcel.size for parcel in parcels)
        accepted: list[Parcel] = []
        left: list[Parcel] = []
        for parcel in parcels:
            if (outbox := parcel.outbox) in self._members:
                # Until the present call has opened it, `accepted` is what an earlier call was told.
                (accepted if outbox.ids and parcel.stop <= outbox.accepted else left).append(parcel)
        if accepted:
            self.unsynced.append((request, accepted))
        self._put_back(left)

    def note_durable(self, requests: int) -> bool:
        """The call's first so many requests are durable. Return whether that is news."""
        before = len(self.unsynced)
        while self.unsynced and self.unsynced[0][0] <= requests:
            for parcel in self.unsynced.popleft()[1]:
                parcel.outbox.note_durable(parcel)
        return len(self.unsynced) < before
