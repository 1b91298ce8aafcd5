"""Serves windows. A draw runs from top to bottom: wait, pick, read, and for a Fifo table consume."""

from collections.abc import Sequence

import numpy as np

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
from replaysvc.engine.table.stored import Located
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
                    rows, located, columns = self._pick(request, consuming)
                    with self._picker.refunding(request.draw, request.stride):
                        served = self._read(rows, located, request.length, columns)
                    if consuming:
                        self._consumer.consume(request, served)
                    return served

    def _pick(self, request: WindowRequest, consuming: bool) -> tuple[Picked, Located, list[ColumnRuns]]:
        picker = self._picker
        with picker.locked(request.draw) as settings:
            if consuming != (settings.selector.consumes and not request.draw.evaluation):
                raise Shortage("The table's selector was changed during the draw. Try again.", 0)
            if self._state.meta.schema is None:
                picker.sources(request.shape)  # refuses windows that can never be served
                raise picker.no_window(request.shape)
            columns = self._plan(request)
            rows = picker.pick(request.draw, request.shape, request.stride)
            return rows, self._locate(rows, request.length), columns

    def _locate(self, rows: Picked, length: int) -> Located:
        return self._state.contents.locate(self._state.schema, rows.slots, rows.starts, rows.starts + length)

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
        columns = plan_columns(
            schema if keys or request.added_fields else schema.original,
            keys,
            context_keys,
            request.length,
            request.context,
        )
        limits.check_batch(rows, request.length, rows * sum(c.steps * c.column.row_bytes for c in columns))
        return columns

    def _read(self, rows: Picked, located: Located, length: int, columns: list[ColumnRuns]) -> Served:
        self._reader.read(located, rows.starts, length, columns)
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
        added_fields: bool = False,
    ) -> Served:
        if stop <= start:
            raise InvalidRequest(f"A range to read must start before it stops; got {start} to {stop}.")
        request = WindowRequest(
            DrawRequest(1), stop - start, keys=keys, nested_keys=nested_keys, added_fields=added_fields
        )

        with Attempts(self._state, caller, 0) as attempts:
            while True:
                with attempts.next():
                    with self._state.locks.reading():
                        rows = self._at(number, start, stop)
                        located, columns = self._locate(rows, stop - start), self._plan(request)
                    return self._read(rows, located, stop - start, columns)

    def _at(self, number: int, start: int, stop: int) -> Picked:
        state, index = self._state, self._state.contents.index
        slots = index.slots(np.array([min(number, 1 << 62)]))
        if not slots[0]:
            raise InvalidRequest(f"The {state.label} has no stream {number}; see table.streams().")
        if (
            stop > int(index.next[slots[0]])
            or state.contents.count_held(slots, np.array([start]), np.array([stop]))[0] != stop - start
        ):
            _, starts, stops = index.fifo_spans(slots, 0)
            raise InvalidRequest(
                f"Stream {number} of {state.label} does not hold all of the steps {start} to {stop}: "
                f"its live ranges are {list(zip(starts.tolist(), stops.tolist(), strict=True))[:8]}."
            )
        return self._picker.at(slots, np.array([start]))
