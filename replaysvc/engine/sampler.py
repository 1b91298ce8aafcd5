"""Serves windows: drawn by the selector, taken from a Fifo table, or read by position."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from replaysvc import limits
from replaysvc.engine.picking import DrawRequest, Picked, Picker, Shortage
from replaysvc.engine.reading import ColumnRuns, WindowReader, plan_columns
from replaysvc.engine.state import TableState
from replaysvc.engine.stream import Stream
from replaysvc.engine.upkeep import Upkeep
from replaysvc.engine.waiting import Caller
from replaysvc.errors import InvalidRequest
from replaysvc.sampling.queue import earliest_finished, next_valid
from replaysvc.sampling.windows import Shape

_PREFETCH = 4
_PREFETCH_OF_INDEPENDENT_ROWS = 24
_REMEMBERED_BATCHES = 64
_REMEMBERED_BYTES = 32 << 20


@dataclass
class WindowRequest:
    draw: DrawRequest
    length: int
    context: int = 0
    keys: Sequence[str] = ()
    context_keys: Sequence[str] = ()
    within_episode: bool = False
    request_id: bytes = b""

    def __post_init__(self) -> None:
        limits.check_int("A window's length", self.length, 1, limits.BATCH_STEPS)
        limits.check_int("context", self.context, 0, self.length - 1)
        limits.check_int("The length of a request id", len(self.request_id), 0, 64)
        limits.check_batch(self.draw.batch_size, self.length, 0)

    @property
    def cost(self) -> int:
        return self.draw.batch_size * (self.length - self.context)

    @property
    def shape(self) -> Shape:
        return Shape(self.length, self.within_episode)


class Served(NamedTuple):
    rows: Picked
    columns: list[ColumnRuns]

    @property
    def size(self) -> int:
        return sum(len(run.data) for column in self.columns for run in column.runs)


class Sampler:
    def __init__(self, state: TableState, upkeep: Upkeep, picker: Picker) -> None:
        self._state = state
        self._upkeep = upkeep
        self._picker = picker
        self._reader = WindowReader()
        self._queue_lock = threading.Lock()  # one Fifo batch at a time; taken before the table's locks
        self._remembered: OrderedDict[bytes, Served] = OrderedDict()

    def sample(self, request: WindowRequest, caller: Caller) -> Served:
        return self._picker.until_served(lambda: self._attempt(request), request.draw.wait, caller)

    def prefetch_allowance(self, request: WindowRequest) -> int:
        """A batch drawn ahead is charged before it is used, so it must fit within the limiter's slack."""
        settings = self._state.meta.settings
        if not request.draw.evaluation:
            if settings.limiter:
                return min(1, int(settings.limiter.slack // (4 * request.cost)))
            if settings.is_queue or settings.online:
                return 0 if settings.is_queue else 2
        rows_depend_on_batch = settings.prioritized or (settings.reservoir and settings.reservoir.per_batch)
        return _PREFETCH if rows_depend_on_batch else _PREFETCH_OF_INDEPENDENT_ROWS

    def _plan(self, request: WindowRequest) -> list[ColumnRuns]:
        schema, rows = self._state.schema, request.draw.batch_size
        columns = plan_columns(schema, request.keys, request.context_keys, request.length, request.context)
        limits.check_batch(rows, request.length, rows * sum(c.steps * c.column.row_bytes for c in columns))
        return columns

    def _attempt(self, request: WindowRequest) -> Served:
        picker, state = self._picker, self._state
        if state.meta.schema is None:
            with picker.locked(request.draw):
                picker.sources(request.shape)  # refuses windows that can never be served
                raise picker.no_window(request.shape)
        columns = self._plan(request)
        if state.meta.settings.is_queue and not request.draw.evaluation:
            with self._queue_lock:
                return self._remembered.get(request.request_id) or self._take_from_queue(request, columns)
        with picker.locked(request.draw):
            rows = picker.pick(request.draw, request.shape, request.cost)
        with picker.refunding(request.draw, request.cost):
            return self._read(rows, request.length, columns)

    def _read(self, rows: Picked, length: int, columns: list[ColumnRuns]) -> Served:
        self._reader.read(list(zip(rows.chunks, rows.starts.tolist(), strict=True)), length, columns)
        return Served(rows, columns)

    def _take_from_queue(self, request: WindowRequest, columns: list[ColumnRuns]) -> Served:
        """Steps leave only after they were read, so a failed read costs none of the others."""
        state = self._state
        stride = request.length - request.context
        with self._picker.locked(request.draw):
            taken = self._next_in_queue(request, stride)
            rows = self._picker.in_order(taken)
        served = self._read(rows, request.length, columns)
        with state.mutex:
            with state.writing():
                for number, start in taken:
                    if stream := state.contents.streams.get(number):
                        self._drop_unserved(stream, start)
                        state.contents.trim(stream, start + stride)
                        stream.served = start + request.length
                self._picker.charge(request.draw, request.cost)
                self._drop_unservable(request)
            # Logged before the reply, so that a restart does not serve these again.
            with contextlib.suppress(OSError):
                self._upkeep.log_changes()
        state.writers.signal.notify()
        state.work_due.set()
        self._remember(request.request_id, served)
        return served

    def _drop_unservable(self, request: WindowRequest) -> list[tuple[int, int, int]]:
        """Drop the steps that begin no window, and return each stream's (number, first, next)."""
        state, contents = self._state, self._state.contents
        windows, spans = state.windows(request.shape), []
        for stream in contents.streams.values():
            if stream.first < stream.next:
                start = next_valid(
                    contents.index, windows, request.length, stream.number, stream.first, stream.next
                )
                is_short_tail = stream.closed and start + request.length > stream.next
                self._drop_unserved(stream, stream.next if is_short_tail else start)
                spans.append((stream.number, stream.first, stream.next))
        return spans

    def _drop_unserved(self, stream: Stream, position: int) -> None:
        contents = self._state.contents
        self._state.counters.dropped += contents.count_stored(
            stream, max(stream.first, stream.served), position
        )
        contents.trim(stream, position)

    def _next_in_queue(self, request: WindowRequest, stride: int) -> list[tuple[int, int]]:
        state, wanted = self._state, request.draw.batch_size
        spans = self._drop_unservable(request)
        windows = state.windows(request.shape)
        taken = earliest_finished(
            state.contents.index, windows, spans, length=request.length, stride=stride, limit=wanted
        )
        if len(taken) < wanted:
            raise Shortage(
                f"The {state.label} has {len(taken)} of the {wanted} unserved windows of {request.length} "
                f"steps that a batch needs; it holds {state.contents.steps} steps. Write more, or wait.",
                (wanted - len(taken) - 1) * stride + min(stride, 32),
            )
        return taken

    def _remember(self, request_id: bytes, served: Served) -> None:
        remembered = self._remembered
        if request_id:
            served.rows.chunks = []
            remembered[request_id] = served
        while len(remembered) > _REMEMBERED_BATCHES or (
            len(remembered) > 1 and sum(batch.size for batch in remembered.values()) > _REMEMBERED_BYTES
        ):
            remembered.popitem(last=False)

    def read(self, number: int, start: int, stop: int, keys: Sequence[str], caller: Caller) -> Served:
        if stop <= start:
            raise InvalidRequest(f"A range to read must start before it stops; got {start} to {stop}.")
        state, contents = self._state, self._state.contents
        request = WindowRequest(DrawRequest(1), stop - start, keys=keys)

        def attempt() -> Served:
            with state.reading():
                stream = contents.streams.get(number)
                if stream is None:
                    raise InvalidRequest(f"The {state.label} has no stream {number}; see table.streams().")
                if stop > stream.next or contents.index.count_held(number, start, stop) != stop - start:
                    raise InvalidRequest(
                        f"Stream {number} of {state.label} does not hold all of the steps {start} to {stop}: "
                        f"its live ranges are {stream.live_spans()[:8]}."
                    )
                rows = self._picker.in_order([(number, start)])
            return self._read(rows, stop - start, self._plan(request))

        return self._picker.until_served(attempt, 0, caller)
