"""Serves a Fifo table: each window once, the earliest finished first."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable

from replaysvc.engine.picking import Picked, Picker, Shortage
from replaysvc.engine.state import TableState
from replaysvc.engine.stream import Stream
from replaysvc.engine.upkeep import Upkeep
from replaysvc.engine.window_request import Served, WindowRequest
from replaysvc.sampling.queue import Cursor, earliest_finished, next_valid
from replaysvc.sampling.windows import WindowSet

_REMEMBERED_BATCHES = 64
_REMEMBERED_BYTES = 32 << 20


class FifoServer:
    """A stream's cursor is its first step in the table, so serving a window is evicting it."""

    def __init__(self, state: TableState, upkeep: Upkeep, picker: Picker) -> None:
        self._state = state
        self._upkeep = upkeep
        self._picker = picker
        self._lock = threading.Lock()  # one batch at a time; taken before the table's locks
        self._remembered: OrderedDict[bytes, Served] = OrderedDict()
        self._remembered_bytes = 0

    def serve(self, request: WindowRequest, read: Callable[[Picked], Served]) -> Served:
        """Steps leave only after they were read, so a failed read costs none of the others."""
        with self._lock:
            if served := self._remembered.get(request.request_id):
                return served
            with self._picker.locked(request.draw):
                taken = self._next_windows(request)
                rows = self._picker.in_order(taken)
            served = read(rows)
            self._consume(request, taken)
            self._remember(request.request_id, served)
            return served

    def _next_windows(self, request: WindowRequest) -> list[tuple[int, int]]:
        """A request that cannot be served drops nothing, unless a writer needs the room."""
        state, contents = self._state, self._state.contents
        wanted, length, stride = request.draw.batch_size, request.length, request.length - request.context
        windows = state.windows(request.shape)
        with contents.oldest_streams() as streams:
            cursors = (
                Cursor(stream.number, stream.first, stream.next, arrival) for arrival, stream in streams
            )
            taken = earliest_finished(contents.index, windows, cursors, length, stride, wanted)
        if len(taken) < wanted:
            if state.writer_needs_room:
                self._make_room(windows, length)
            raise Shortage(
                f"The {state.label} has {len(taken)} of the {wanted} unserved windows of {length} steps "
                f"that a batch needs; it holds {contents.steps} steps. Write more, or wait longer.",
                (wanted - len(taken) - 1) * stride + min(stride, 32),
            )
        return taken

    def _make_room(self, windows: WindowSet, length: int) -> None:
        state = self._state
        with state.contents.oldest_streams() as streams:
            for _, stream in streams:
                if state.contents.steps < state.meta.settings.capacity:
                    state.writer_needs_room = False
                    break
                self._drop_unservable(stream, windows, length)

    def _consume(self, request: WindowRequest, taken: list[tuple[int, int]]) -> None:
        state, contents = self._state, self._state.contents
        with state.mutex:
            with state.writing():
                windows = state.windows(request.shape)
                for number, start in taken:
                    if stream := contents.streams.get(number):
                        self._drop_before(stream, start)
                        contents.trim(stream, start + request.length - request.context)
                        stream.served = start + request.length
                        self._drop_unservable(stream, windows, request.length)
                while contents.newly_closed:
                    self._drop_unservable(contents.newly_closed.pop(), windows, request.length)
                state.writer_needs_room = False
                self._picker.charge(request.draw, request.cost)
            # Logged before the reply, so that a restart does not serve these again.
            with contextlib.suppress(OSError):
                self._upkeep.log_changes()
        state.writers.signal.notify()

    def _drop_unservable(self, stream: Stream, windows: WindowSet, length: int) -> None:
        """Drop the leading steps that begin no window, and a closed stream's short tail."""
        start = next_valid(
            self._state.contents.index, windows, length, stream.number, stream.first, stream.next
        )
        self._drop_before(stream, stream.next if stream.closed and start + length > stream.next else start)

    def _drop_before(self, stream: Stream, position: int) -> None:
        contents = self._state.contents
        self._state.counters.dropped += contents.count_stored(
            stream, max(stream.first, stream.served), position
        )
        contents.trim(stream, position)

    def _remember(self, request_id: bytes, served: Served) -> None:
        if not request_id:
            return
        served.rows.chunks = []
        remembered = self._remembered
        remembered[request_id] = served
        self._remembered_bytes += _size(served)
        while len(remembered) > _REMEMBERED_BATCHES or (
            len(remembered) > 1 and self._remembered_bytes > _REMEMBERED_BYTES
        ):
            self._remembered_bytes -= _size(remembered.popitem(last=False)[1])


def _size(served: Served) -> int:
    return sum(len(run.data) for column in served.columns for run in column.runs)
