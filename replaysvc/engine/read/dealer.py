"""Serves one kind of batch to a learner in this process, from pools that are drawn in bulk.

A draw costs about a millisecond, however few rows it has. A batch from a pool costs a few slices, needs no
message, and takes no lock that an interrupt could leave held.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from replaysvc.codec.frames import holds_images
from replaysvc.core import limits, step_ids
from replaysvc.core.machine import keep_freed_memory
from replaysvc.core.schema import Array, Field
from replaysvc.core.shape import TRANSITION, Shape
from replaysvc.engine.read.gather import Gather
from replaysvc.engine.read.picker import Picker
from replaysvc.engine.read.pool import Hand, Pool
from replaysvc.engine.read.request import DrawRequest, Picked
from replaysvc.engine.table.state import TableState
from replaysvc.sampling.index import split_keys
from replaysvc.sampling.valid import ValidWindows
from replaysvc.storage.format import Damage

_POOL_ROWS, _POOL_BYTES = 16384, 8 << 20
_PACKED_IMAGES = 8  # an image that is still packed counts for so many times less
_GROWTH = 4  # of a pool over the one before, so that a few draws waste little
_MAX_HORIZON = 1 << 17


class Plan(Protocol):
    gather: Gather
    unfinished: Array  # for each row, whether its stream's next step could change it

    def columns(self) -> list[Any]:
        """Each gives an array when it is sliced by rows. Call it once `gather` has loaded."""


class Reading(Protocol):
    """What the rows of a batch are made of."""

    shape: Shape
    fields: list[Field]
    stride: int  # the steps of a row that count as sampled
    row_steps: int  # the most that a row gathers

    def plan(self, rows: Picked) -> Plan: ...


def can_deal(state: TableState, reading: Reading, draw: DrawRequest) -> bool:
    """Whether rows are uniform, a draw changes nothing, and only new steps change what a row may be."""
    settings, columns = state.meta.settings, {field.column for field in reading.fields}
    mutable = settings.mutable_columns(state.schema)
    return (
        settings.selector.weighs_alike
        and not (settings.selector.consumes or settings.reservoir or settings.max_bytes)
        and (draw.evaluation or not (settings.limiter or (settings.online and not reading.shape.frame_stack)))
        and (reading.shape == TRANSITION or not settings.counts_transitions)
        and not any(mutable[column] for column in columns)
    )


class Dealer:
    """It is thread-safe. A batch is a list: the reading's columns, the step ids, and each row's chance.

    With a seed, its batches depend only on the order of adds and draws, and not on when steps were delivered.
    """

    def __init__(self, state: TableState, picker: Picker, reading: Reading, draw: DrawRequest) -> None:
        self._state, self._meta, self._picker, self._reading = state, state.meta, picker, reading
        self.schema = state.schema
        self._size = draw.batch_size
        self._sampled = 0 if draw.evaluation else draw.batch_size * reading.stride
        self._rng = np.random.default_rng([*draw.seed, 1] if draw.seed else None)
        columns = [state.schema.columns[index] for index in {field.column for field in reading.fields}]
        step_bytes = sum(c.row_bytes // (_PACKED_IMAGES if holds_images(c) else 1) for c in columns)
        steps = min(_POOL_BYTES // (step_bytes + step_ids.SIZE), limits.BATCH_STEPS)
        self._most_hands = max(1, min(_POOL_ROWS, steps // reading.row_steps) // self._size)
        keep_freed_memory()
        self._pool: Pool | None = None
        self._hands = 1  # that the pool began with

    def take(self) -> Hand | None:
        """The next hand, which goes to `play`, and then to `settle` if that gives nothing."""
        try:
            return self._pool.hands.popleft() if self._pool else None
        except IndexError:
            return None

    def play(
        self, hand: Hand, steps: int, windows: int, streams: Callable[[], Iterable[int]]
    ) -> list[Any] | None:
        """Its batch, if that stands once the table has the steps that are on their way to these streams."""
        pool = hand.pool
        if not (count := pool.count_if_standing(hand, steps, windows)):
            return None
        if steps and pool.bare_streams and not pool.bare_streams.isdisjoint(streams()):
            return None
        return self._batch(pool, hand.rows, count)

    def _batch(self, pool: Pool, rows: slice, count: int) -> list[Any]:
        batch = [column[rows] for column in pool.columns]
        batch.append(1 / count)
        if self._sampled:
            self._state.selection.count_batch(self._sampled)
        return batch

    def settle(self, hand: Hand | None) -> list[Any] | None:
        """In a shielded call, with all steps delivered: a batch. None if it takes a plain draw, for good."""
        state = self._state
        with state.files.pins.pinned():
            with state.locks.changing():
                if state.ended or state.meta is not self._meta:
                    return None
                valid = state.selection.windows(self._reading.shape).valid
                if not (count := valid.count):
                    return None
                state.alarm.soon()  # for the counters
                if (old := hand.pool if hand else self._pool) and old.catch_up(valid) and hand:  # noqa: SIM102
                    if old.count_if_standing(hand, 0, 0):
                        return self._batch(old, hand.rows, count)
                pool, rows = self._draw(valid, hand, old)
                plan = self._reading.plan(rows)
                if self._hands > 1:
                    pool.deal(self._size, plan.unfinished, self._rng)
            try:
                plan.gather.load()
            except (Damage, OSError):  # a plain draw knows what to do
                return None
        pool.columns = [*plan.columns(), self._ids(rows)]
        self._pool = pool
        return self._batch(pool, slice(self._size), count)

    def _draw(self, valid: ValidWindows, hand: Hand | None, old: Pool | None) -> tuple[Pool, Picked]:
        """A new pool, whose first rows are those of the hand that did not stand."""
        used = max(1, self._hands - len(old.hands) - bool(hand)) if old else 1
        steps, windows = (old.standing.new_steps / used, old.standing.new_windows / used) if old else (0, 0)
        # A hand is the likelier to be changed the later it comes. This is about how many last.
        lasting = math.sqrt(valid.count / (self._size * windows)) if windows else math.inf
        self._hands = max(1, int(min(_GROWTH * used, self._most_hands, lasting)))
        ends = valid.at(self._rng.integers(valid.count, size=self._hands * self._size))
        if hand:
            amended = hand.pool.amended(hand, valid)
            np.copyto(ends[: self._size], amended, where=amended >= 0)
        horizon = min(int(2 * steps * self._hands) + 32, _MAX_HORIZON) if steps and self._hands > 1 else 0
        slots, positions = split_keys(ends)
        shape = self._reading.shape
        starts = positions if shape.frame_stack else positions - (shape.length - 1)
        return Pool(self._state, valid, ends, horizon), self._picker.at(slots, starts)

    def _ids(self, rows: Picked) -> Array:
        if self._reading.shape.frame_stack:
            return np.frombuffer(bytearray(rows.step_ids), np.uint8).reshape(-1, step_ids.SIZE)
        return step_ids.expand(rows.step_ids, self._reading.shape.length)
