"""The last stage of a draw from a Fifo table: taking what was served out of it."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator

from replaysvc.core.locks import requires
from replaysvc.core.shape import Shape
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.read.request import DrawRequest, Served, WindowRequest
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.streams import Stream
from replaysvc.sampling.queue import next_valid
from replaysvc.sampling.valid import ValidWindows

_REMEMBERED_BATCHES = 64
_REMEMBERED_BYTES = 32 << 20


class Consumer:
    """Steps leave only after they were read, so a failed read costs none.

    A draw holds `_lock` from its pick until `consume`, so that no two take the same window. It is
    taken before the table's locks, and also guards the batches that are remembered for retries.
    """

    def __init__(self, state: TableState, maintainer: Maintainer) -> None:
        self._state = state
        self._maintainer = maintainer
        self._lock = threading.Lock()
        self.remembered: OrderedDict[bytes, Served] = OrderedDict()  # by request id
        self._remembered_bytes = 0

    @contextlib.contextmanager
    def turn(self, request: DrawRequest) -> Iterator[bool]:
        """Gives whether the draw consumes. One that does has the table to itself."""
        consuming = self._state.meta.settings.selector.consumes and not request.evaluation
        with self._lock if consuming else contextlib.nullcontext():
            yield consuming

    def consume(self, request: WindowRequest, served: Served) -> None:
        assert self._lock.locked()
        state, streams = self._state, self._state.contents.streams
        with state.locks.mutex:
            with state.locks.writing():
                valid = state.selection.windows(request.shape).valid
                for number, start in zip(
                    served.rows.streams.tolist(), served.rows.starts.tolist(), strict=True
                ):
                    if stream := streams.get(number):
                        _drop_before(state, stream, start)
                        state.contents.trim(stream, start + request.stride)
                        stream.served = start + request.length
                        _drop_unservable(state, stream, valid)
                while streams.newly_closed:
                    _drop_unservable(state, streams.newly_closed.pop(), valid)
                state.writer_needs_room = False
            # Logged before the reply, so that a restart does not serve these again.
            with contextlib.suppress(OSError):
                self._maintainer.log_changes()
        state.writers.signal.notify()
        if request.request_id:
            self._remember(request.request_id, served)

    def _remember(self, request_id: bytes, served: Served) -> None:
        served.rows.chunks, remembered = [], self.remembered
        remembered[request_id] = served
        self._remembered_bytes += _size(served)
        while len(remembered) > _REMEMBERED_BATCHES or (
            len(remembered) > 1 and self._remembered_bytes > _REMEMBERED_BYTES
        ):
            self._remembered_bytes -= _size(remembered.popitem(last=False)[1])


def _size(served: Served) -> int:
    return sum(len(run.data) for column in served.columns for run in column.runs)


@requires("mutex", "write")
def make_room(state: TableState, shape: Shape) -> None:
    """A draw that cannot be served drops steps only if a writer needs the room, and no more than that."""
    if state.writer_needs_room:
        valid = state.selection.windows(shape).valid
        with contextlib.closing(state.contents.eviction_order.oldest_first()) as streams:
            for _, stream in streams:
                if state.contents.steps < state.meta.settings.capacity:
                    state.writer_needs_room = False
                    break
                _drop_unservable(state, stream, valid)


def _drop_unservable(state: TableState, stream: Stream, valid: ValidWindows) -> None:
    """Drop the leading steps that begin no window, and a closed stream's short tail."""
    start = next_valid(valid, stream.number, stream.first, stream.next)
    _drop_before(
        state, stream, stream.next if stream.closed and start + valid.shape.length > stream.next else start
    )


def _drop_before(state: TableState, stream: Stream, position: int) -> None:
    state.counters.dropped += stream.count_stored(max(stream.first, stream.served), position)
    state.contents.trim(stream, position)
