"""Serves n-step transitions. Whole blocks would be too much for single rows, so rows are gathered here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaysvc.core import limits
from replaysvc.core.errors import InvalidRequest, SchemaError, quoted
from replaysvc.core.schema import Array, Field
from replaysvc.core.shape import Shape
from replaysvc.engine.read.attempts import Attempts
from replaysvc.engine.read.picker import Picker
from replaysvc.engine.read.request import DrawRequest, Picked
from replaysvc.engine.table.state import TableState
from replaysvc.engine.table.stored import Located
from replaysvc.engine.table.waiting import Caller
from replaysvc.storage.row_cache import RowCache


@dataclass
class TransitionRequest:
    draw: DrawRequest
    n_step: int
    gamma: float
    frame_stack: int
    obs_keys: Sequence[str]
    action_keys: Sequence[str]
    action_leads_to_row: bool
    distinct: bool

    def __post_init__(self) -> None:
        limits.check_int("n_step", self.n_step, 1, limits.TRANSITION_SPAN)
        limits.check_int("frame_stack", self.frame_stack, 1, limits.TRANSITION_SPAN)
        limits.check_float("gamma", self.gamma, 0, 1)


class ServedTransitions(NamedTuple):
    rows: Picked
    reward: Array
    discount: Array
    terminated: Array
    truncated: Array
    frames: Array  # (2, rows, frame_stack), indexing the arrays of the obs keys
    arrays: list[Array]  # uint8, for the obs keys and then the action keys


class _Reach(NamedTuple):
    """How far each transition reaches, from the index alone."""

    steps: Array  # k: the rewards that it sums
    ends_episode: Array
    episode_start: Array  # or 0, if that has been evicted


class TransitionSampler:
    def __init__(self, state: TableState, picker: Picker) -> None:
        self._state = state
        self._picker = picker

    def sample(self, request: TransitionRequest, caller: Caller) -> ServedTransitions:
        with Attempts(self._state, caller, request.draw.wait) as attempts:
            while True:
                with attempts.next():
                    return self._pick_and_read(request)

    def _pick_and_read(self, request: TransitionRequest) -> ServedTransitions:
        state, picker = self._state, self._picker
        shape, count = Shape.of_transitions(request.frame_stack), request.draw.batch_size
        with picker.locked(request.draw) as settings:
            if settings.selector.consumes and not request.draw.evaluation:
                raise InvalidRequest(
                    "A Fifo table serves windows in order; transitions cannot be drawn from it."
                )
            if state.meta.schema is None:
                raise picker.no_window(shape)
            observed, acted = state.schema.select(request.obs_keys), state.schema.select(request.action_keys)
            reward = self._scalar("reward")
            terminal = self._scalar("is_terminal") if "is_terminal" in state.schema.fields else None
            span = request.n_step + 2 * request.frame_stack
            widths = {f.column: state.schema.columns[f.column].row_bytes for f in (*observed, *acted)}
            size = 2 * request.frame_stack * sum(widths.values())
            size += request.n_step * state.schema.columns[reward.column].row_bytes
            limits.check_batch(count, span, count * size)
            rows = picker.pick(request.draw, shape, 1, distinct=request.distinct)
            reach = self._reach(rows, request)
            earliest = np.maximum(rows.starts - request.frame_stack, reach.episode_start)
            located = state.contents.locate(state.schema, rows.slots, earliest, rows.starts + reach.steps)
        with picker.refunding(request.draw, 1):
            return self._gather(
                request, rows, reach, _Gatherer(state, located), observed, acted, reward, terminal
            )

    def _scalar(self, name: str) -> Field:
        field = self._state.schema.field(name)
        if any(size != 1 for size in field.shape) or field.dtype_name.startswith("complex"):
            raise SchemaError(f"Transitions need one real number a step in field {quoted(name)}.")
        return field

    def _reach(self, rows: Picked, request: TransitionRequest) -> _Reach:
        """A row's position is that of the step after its observation."""
        index, starts = self._state.contents.index, rows.starts
        began, ends = index.episode_around(rows.slots, starts)
        stops = np.minimum(np.minimum(ends, starts + request.n_step), index.next.take(rows.slots))
        if request.n_step > 1:  # its first step is held, and the others must be so on the same side
            gaps = index.gaps.overlapping(rows.slots, starts, np.where(rows.long_term, starts, stops))
            np.minimum.at(stops, gaps.which, gaps.starts)
            if reservoir := self._state.meta.settings.reservoir:
                splice_ends = starts - starts % reservoir.splice + reservoir.splice
                stops = np.where(rows.long_term, np.minimum(stops, splice_ends), stops)
        return _Reach(stops - starts, stops == ends, np.maximum(began, 0))

    def _gather(
        self,
        request: TransitionRequest,
        rows: Picked,
        reach: _Reach,
        gather: "_Gatherer",
        observed: list[Field],
        acted: list[Field],
        reward: Field,
        terminal: Field | None,
    ) -> ServedTransitions:
        count, stack, n_step = len(rows.starts), request.frame_stack, request.n_step
        own = np.arange(count)
        at, final = rows.starts - 1, rows.starts + reach.steps - 1

        if stack == 1:
            owners, positions = np.concatenate((own, own)), np.concatenate((at, final))
            frames = np.arange(2 * count)
        else:  # the two stacks overlap, so send each frame once
            stacked = np.stack((at, final))[:, :, None] + np.arange(1 - stack, 1)
            stacked = np.maximum(stacked, reach.episode_start[:, None])
            unique, frames = np.unique(own[:, None] << 40 | stacked, return_inverse=True)
            owners, positions = unique >> 40, unique & (1 << 40) - 1
        columns = gather.columns(observed, owners, positions)
        arrays = [_bytes_of(field, columns) for field in observed]

        # With one step and one frame, the rows of next_obs are also those of the reward.
        known = {index: both[count:] for index, both in columns.items()} if stack == n_step == 1 else {}
        # The table's word counts too, so that a client of release 0.1 also gets the right action.
        leads = request.action_leads_to_row or self._state.meta.settings.action_leads_to_row
        leading = [reward, *([terminal] if terminal else []), *(acted if leads else [])]
        if unknown := [field for field in leading if field.column not in known]:
            summed = np.minimum(rows.starts[:, None] + np.arange(n_step), final[:, None])
            known |= gather.columns(unknown, own.repeat(n_step), summed.reshape(-1))
        if leads:
            arrays += [_bytes_of(field, known)[::n_step] for field in acted]
        else:
            columns = gather.columns(acted, own, at)
            arrays += [_bytes_of(field, columns) for field in acted]

        def numbers(field: Field) -> Array:
            return np.ascontiguousarray(_bytes_of(field, known)).view(field.dtype).reshape(count, n_step)

        counted = np.arange(n_step) < reach.steps[:, None]
        rewards = np.where(counted, numbers(reward).astype(np.float64), 0)
        terminated = numbers(terminal)[:, -1] != 0 if terminal else np.zeros(count, bool)
        return ServedTransitions(
            rows,
            (rewards * request.gamma ** np.arange(n_step)).sum(axis=1).astype(np.float32),
            np.where(terminated, 0, request.gamma**reach.steps).astype(np.float32),
            terminated,
            reach.ends_episode & ~terminated,
            frames.astype(np.int32),
            arrays,
        )


def _bytes_of(field: Field, columns: dict[int, Array]) -> Array:
    return columns[field.column][:, field.offset : field.offset + field.nbytes]


class _Gatherer:
    """Fetches single rows of the streams that one batch picked."""

    def __init__(self, state: TableState, located: Located) -> None:
        self._state = state
        self._located = located

    def columns(self, fields: Sequence[Field], owners: Array, positions: Array) -> dict[int, Array]:
        """The columns that hold `fields`, at `positions` in the streams of the batch's rows `owners`."""
        return {index: self._column(index, owners, positions) for index in {f.column for f in fields}}

    def _column(self, index: int, owners: Array, positions: Array) -> Array:
        state, located, schema = self._state, self._located, self._located.reader.schema
        row_bytes, unit, streams = (
            schema.columns[index].row_bytes,
            schema.block_steps,
            located.numbers[owners],
        )

        def load(row: int, position: int) -> tuple[Array, int]:
            start, stop, source = located.around(owners.item(row), position)
            aligned = position - position % unit
            start, stop = max(aligned, start), min(aligned + unit, stop)
            return located.reader.rows(streams.item(row), source, schema.columns[index], start, stop), start

        if any(state.meta.settings.is_mutable(field.name) for field in schema.columns[index].fields):
            cache = RowCache(row_bytes, unit, 0)  # rows that may be rewritten are never kept
        else:
            cache = state.resources.row_cache(state.meta.id, index, row_bytes, unit)
        return cache.gather(streams, positions, load)
