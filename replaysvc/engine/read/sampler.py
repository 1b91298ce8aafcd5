"""Serves windows. A draw runs from top to bottom: wait, pick, read, and for a Fifo table consume."""

from collections.abc import Sequence

from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest
from replaysvc.core.rate_limit import batches_ahead
from replaysvc.engine.maintenance.maintainer import Maintainer
from replaysvc.engine.read.attempts import Attempts, Shortage
from replaysvc.engine.read.consumer import Consumer
from replaysvc.engine.read.picker import Picker
from replaysvc.engine.read.request import ColumnRuns, DrawRequest, Picked, Served, WindowRequest
from replaysvc.engine.read.window_reader import WindowReader, plan_columns
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.waiting import Caller

_PREFETCH = 4
_PREFETCH_OF_INDEPENDENT_ROWS = 48


class Sampler:
    def __init__(self, state: TableState, maintainer: Maintainer, picker: Picker) -> None:
        self._state = state
        self._picker = picker
        self._reader = WindowReader()
        self._consumer = Consumer(state, maintainer)

    def sample(self, request: WindowRequest, caller: Caller) -> Served:
        with Attempts(self._state, caller, request.draw.wait) as attempts:
            while True:
                with attempts.next(), self._consumer.turn(request.draw) as consuming:
                    if consuming and (served := self._consumer.remembered.get(request.request_id)):
                        return served
                    rows, columns = self._pick(request, consuming)
                    with self._picker.refunding(request.draw, request.stride):
                        served = self._read(rows, request.length, columns)
                    if consuming:
                        self._consumer.consume(request, served)
                    return served

    def _pick(self, request: WindowRequest, consuming: bool) -> tuple[Picked, list[ColumnRuns]]:
        picker = self._picker
        with picker.locked(request.draw) as settings:
            if consuming != (settings.selector.consumes and not request.draw.evaluation):
                raise Shortage("The table's selector was changed during the draw. Try again.", 0)
            if self._state.meta.schema is None:
                picker.sources(request.shape)  # refuses windows that can never be served
                raise picker.no_window(request.shape)
            columns = self._plan(request)
            return picker.pick(request.draw, request.shape, request.stride), columns

    def prefetch_allowance(self, request: WindowRequest) -> int:
        """How many such batches a learner may draw ahead."""
        settings = self._state.meta.settings
        if not request.draw.evaluation:
            if settings.limiter:
                return batches_ahead(settings.limiter, request.draw.batch_size * request.stride)
            if settings.selector.consumes or settings.online:
                return 0 if settings.selector.consumes else 2
        rows_depend_on_batch = settings.selector.prioritized or (
            settings.reservoir and settings.reservoir.per_batch
        )
        # Rewritten values should reach the learner soon, so they never wait in the long queue.
        return _PREFETCH if rows_depend_on_batch or settings.mutable else _PREFETCH_OF_INDEPENDENT_ROWS

    def _plan(self, request: WindowRequest) -> list[ColumnRuns]:
        schema, rows = self._state.schema, request.draw.batch_size
        keys, context_keys = request.keys, request.context_keys
        if request.nested_keys:
            keys, context_keys = schema.covered(keys), schema.covered(context_keys)
        columns = plan_columns(schema, keys, context_keys, request.length, request.context)
        limits.check_batch(rows, request.length, rows * sum(c.steps * c.column.row_bytes for c in columns))
        return columns

    def _read(self, rows: Picked, length: int, columns: list[ColumnRuns]) -> Served:
        self._reader.read(list(zip(rows.chunks, rows.starts.tolist(), strict=True)), length, columns)
        return Served(rows, columns)

    def read(
        self,
        number: int,
        start: int,
        stop: int,
        keys: Sequence[str],
        caller: Caller,
        *,
        nested_keys: bool = False,
    ) -> Served:
        if stop <= start:
            raise InvalidRequest(f"A range to read must start before it stops; got {start} to {stop}.")
        request = WindowRequest(DrawRequest(1), stop - start, keys=keys, nested_keys=nested_keys)

        with Attempts(self._state, caller, 0) as attempts:
            while True:
                with attempts.next():
                    return self._read(self._locate(number, start, stop), stop - start, self._plan(request))

    def _locate(self, number: int, start: int, stop: int) -> Picked:
        state, contents = self._state, self._state.contents
        with state.locks.reading():
            stream = contents.streams.get(number)
            if stream is None:
                raise InvalidRequest(f"The {state.label} has no stream {number}; see table.streams().")
            if stop > stream.next or contents.index.count_held(number, start, stop) != stop - start:
                raise InvalidRequest(
                    f"Stream {number} of {state.label} does not hold all of the steps {start} to {stop}: "
                    f"its live ranges are {stream.live_spans()[:8]}."
                )
            return self._picker.at(number, start)
