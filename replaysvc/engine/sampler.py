"""Serves windows: drawn by the selector, taken from a Fifo table, or read by position."""

from collections.abc import Sequence

from replaysvc import limits
from replaysvc.engine.fifo import FifoServer
from replaysvc.engine.picking import DrawRequest, Picked, Picker
from replaysvc.engine.reading import ColumnRuns, WindowReader, plan_columns
from replaysvc.engine.state import TableState
from replaysvc.engine.upkeep import Upkeep
from replaysvc.engine.waiting import Caller
from replaysvc.engine.window_request import Served, WindowRequest
from replaysvc.errors import InvalidRequest
from replaysvc.sampling.limiter import batches_ahead

_PREFETCH = 4
_PREFETCH_OF_INDEPENDENT_ROWS = 48


class Sampler:
    def __init__(self, state: TableState, upkeep: Upkeep, picker: Picker) -> None:
        self._state = state
        self._picker = picker
        self._reader = WindowReader()
        self._fifo = FifoServer(state, upkeep, picker)

    def sample(self, request: WindowRequest, caller: Caller) -> Served:
        return self._picker.until_served(lambda: self._attempt(request), request.draw.wait, caller)

    def prefetch_allowance(self, request: WindowRequest) -> int:
        settings = self._state.meta.settings
        if not request.draw.evaluation:
            if settings.limiter:
                return batches_ahead(settings.limiter, request.cost)
            if settings.is_queue or settings.online:
                return 0 if settings.is_queue else 2
        rows_depend_on_batch = settings.prioritized or (settings.reservoir and settings.reservoir.per_batch)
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

    def _attempt(self, request: WindowRequest) -> Served:
        picker, state = self._picker, self._state
        if state.meta.schema is None:
            with picker.locked(request.draw):
                picker.sources(request.shape)  # refuses windows that can never be served
                raise picker.no_window(request.shape)
        columns = self._plan(request)
        if state.meta.settings.is_queue and not request.draw.evaluation:
            return self._fifo.serve(request, lambda rows: self._read(rows, request.length, columns))
        with picker.locked(request.draw):
            rows = picker.pick(request.draw, request.shape, request.cost)
        with picker.refunding(request.draw, request.cost):
            return self._read(rows, request.length, columns)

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
        state, contents = self._state, self._state.contents
        request = WindowRequest(DrawRequest(1), stop - start, keys=keys, nested_keys=nested_keys)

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
