"""The second stage of a draw: picking its rows, under the index lock."""

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from replaysvc.core import step_ids
from replaysvc.core.errors import InvalidRequest
from replaysvc.core.locks import requires
from replaysvc.core.schema import Array
from replaysvc.core.settings import TableSettings
from replaysvc.core.shape import Shape
from replaysvc.core.shares import importance_weights, too_few_distinct
from replaysvc.engine.read.attempts import Shortage
from replaysvc.engine.read.consumer import make_room
from replaysvc.engine.read.request import DrawRequest, Picked, Plan
from replaysvc.engine.table.state import TableState
from replaysvc.sampling.draw import Drawn, Sources
from replaysvc.sampling.index import split_keys
from replaysvc.sampling.queue import OnlineQueue
from replaysvc.storage import journal
from replaysvc.storage.reading import StepsDamaged

_AGES_KEPT = 64
_NONE = np.empty(0, np.int64)


class Picker:
    """It keeps nothing but its random generator. What a pick changes, it changes under `locked`."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self.locks = state.locks
        self._rng = np.random.default_rng()

    @contextlib.contextmanager
    def locked(self, request: DrawRequest) -> Iterator[TableSettings]:
        """Take the weakest lock that covers what this draw changes, and give the settings in force."""
        state = self._state
        while True:
            meta = state.meta
            settings, train = meta.settings, not request.evaluation
            if train and (settings.selector.consumes or any(settings.selector.zeroing())):
                lock: AbstractContextManager[object] = self.locks.changing()
            elif train and (settings.online or settings.limiter):
                lock = self.locks.writing()
            else:
                lock = self.locks.reading()
            with lock:
                if state.meta is not meta:
                    continue
                try:
                    yield settings
                except Shortage as shortage:
                    shortage.arrivals = state.contents.index.next_arrival
                    raise
                return

    def sources(self, shape: Shape) -> Sources:
        state = self._state
        settings = state.meta.settings
        reservoir = settings.reservoir
        if reservoir and reservoir.fraction and max(shape.length, shape.frame_stack + 1) > reservoir.splice:
            raise InvalidRequest(
                f"Windows of {max(shape.length, shape.frame_stack + 1)} steps do not fit the reservoir's "
                f"splices of {reservoir.splice}. Ask for shorter ones, or raise its splice."
            )
        sides = [state.selection.windows(shape) if shape.length <= state.contents.steps else None, None]
        if reservoir and reservoir.fraction:
            sides[1] = state.selection.windows(shape._replace(splice=reservoir.splice))
        return Sources(sides, [fraction for fraction, _ in settings.selector.components()], reservoir)

    def no_window(self, shape: Shape) -> Shortage:
        return Shortage(shape, max(1, shape.length - self._state.contents.index.longest(episode=False)))

    def _check_limiter(self, request: DrawRequest, cost: int) -> None:
        state = self._state
        if request.evaluation or state.selection.limiter is None:
            return
        inserted, settings = state.contents.index.next_arrival, state.selection.limiter.settings
        if steps := state.selection.limiter.shortfall(inserted, cost):
            raise Shortage(
                f"The rate limit of {state.label} needs {steps} more steps to be written before {cost} can "
                f"be sampled (ratio {settings.ratio:g}, min_steps {settings.min_steps}, {inserted} written).",
                steps,
                "the rate limit",
            )

    def online_queue(self, request: DrawRequest, shape: Shape) -> OnlineQueue | None:
        return None if request.evaluation or shape.frame_stack else self._state.contents.online

    @requires("read")
    def pick(self, request: DrawRequest, shape: Shape, stride: int, *, distinct: bool = False) -> Picked:
        """Call within `locked`. `stride` is the steps of each row that count as sampled."""
        state = self._state
        selector, plan, sources = state.meta.settings.selector, request.plan, self.sources(shape)
        consuming = selector.consumes and not request.evaluation
        if not sources.count:
            raise self._too_few_unserved(request, shape, stride, 0) if consuming else self.no_window(shape)
        if plan is None:
            self._check_limiter(request, request.batch_size * stride)

        # Fresh windows from the online queue come first, and the selector fills the rest.
        fresh = _NONE
        queue = self.online_queue(request, shape)
        if queue and (windows := sources.sides[0]):
            fresh = queue.peek(windows.valid, request.batch_size - (len(plan.sources) if plan else 0))
        rng = np.random.default_rng(list(request.seed)) if request.seed else self._rng
        rows = request.batch_size - len(fresh)
        chosen = _follow(plan, sources, rows, rng) if plan else sources.choose(rows, rng)
        drawn = (
            sources.draw_distinct(rows, rng) if distinct else sources.draw(chosen, rng, stride * consuming)
        )
        if drawn is None:
            raise too_few_distinct(rows, state.label, sources.count, min(sources.count_possible(), rows - 1))
        if len(drawn.ends) < rows:
            raise self._too_few_unserved(request, shape, stride, len(drawn.ends))

        priorities = selector.prioritized
        beta = 0.0 if priorities is None else priorities.beta if request.beta is None else request.beta
        per_row = [
            drawn.probability,
            importance_weights(drawn.probability, beta),
            drawn.sources >= sources.components,
        ]
        slots, ends = split_keys(np.concatenate((fresh, drawn.ends)))
        if queue and len(fresh):
            queue.take(fresh)
            per_row = [np.concatenate(pair) for pair in zip(_not_by_chance(len(fresh)), per_row, strict=True)]
        if not request.evaluation:
            self._zero_priorities(drawn, selector.zeroing(), shape)
            self._charge(request, request.batch_size * stride)
            if state.resources.watched and not consuming:
                self._note_ages(slots[:_AGES_KEPT], ends[:_AGES_KEPT])
        starts = ends if shape.frame_stack else ends - (shape.length - 1)
        return self._picked(slots, starts, *per_row, online_rows=len(fresh))

    def _too_few_unserved(self, request: DrawRequest, shape: Shape, stride: int, found: int) -> Shortage:
        state, wanted = self._state, request.batch_size
        make_room(state, shape)
        return Shortage(
            f"The {state.label} has {found} of the {wanted} unserved windows of {shape.length} steps "
            f"that a batch needs; it holds {state.contents.steps} steps. Write more, or wait longer.",
            (wanted - found - 1) * stride + min(stride, 32),
        )

    def _note_ages(self, slots: Array, ends: Array) -> None:
        """For the web page. A batch's first rows, and estimates, are enough to show how ages are spread."""
        contents = self._state.contents
        arrivals = contents.arrivals.at(slots, ends, exact=False)
        self._state.selection.sampled_ages.append(contents.index.next_arrival - 1 - arrivals)

    @requires("read")
    def at(self, slots: Array, starts: Array) -> Picked:
        """The rows that start there."""
        return self._picked(slots, starts, *_not_by_chance(len(slots)), online_rows=0)

    def _picked(self, slots: Array, starts: Array, *per_row: Array, online_rows: int) -> Picked:
        contents, (probability, weight, long_term) = self._state.contents, per_row
        numbers, online = contents.index.numbers.take(slots), np.arange(len(starts)) < online_rows
        ids = step_ids.pack(self._state.meta.id, numbers, contents.streams.tags(slots), starts)
        return Picked(numbers, starts, slots, ids, probability, weight, online, long_term)

    def _charge(self, request: DrawRequest, steps: int) -> None:
        state = self._state
        state.selection.charge(steps, math.copysign(request.plan.charge, steps) if request.plan else steps)
        state.alarm.soon()  # for the counters
        if state.selection.limiter:
            state.writers.signal.notify()

    @contextlib.contextmanager
    def refunding(self, request: DrawRequest, stride: int) -> Iterator[None]:
        """Take the charge back if the picked batch cannot be read."""
        try:
            yield
        except (StepsDamaged, OSError):
            if not request.evaluation:
                with self.locks.writing():
                    self._charge(request, -request.batch_size * stride)
            raise

    def _zero_priorities(self, drawn: Drawn, zeroing: list[bool], shape: Shape) -> None:
        state, index = self._state, self._state.contents.index
        if not any(zeroing):
            return
        slots, ends = split_keys(drawn.ends[np.array(zeroing)[drawn.sources % len(zeroing)]])
        numbers, span = index.numbers[slots], 1 if shape.frame_stack else shape.length
        update = journal.Priorities(
            numbers, ends + 1 - span, ends + 1, np.zeros(len(ends) * span, np.float32)
        )
        positions = (ends[:, None] - np.arange(span)).reshape(-1)
        state.selection.set_priorities(numbers.repeat(span), positions, update.values)
        try:
            state.log.append([journal.priorities_entry(update)])
        except OSError:
            state.wants_snapshot = True  # sampling must go on while the disk is full


def _not_by_chance(count: int) -> list[Array]:
    return [np.ones(count), np.ones(count, np.float32), np.zeros(count, bool)]


def _follow(plan: Plan, sources: Sources, rows: int, rng: np.random.Generator) -> Array:
    """The source of each row. More may be needed than planned, if another learner took the fresh windows."""
    planned = np.frombuffer(plan.sources, np.uint8).astype(np.intp)
    if len(plan.shares) == len(sources.shares):
        extra = sources.choose(rows - len(planned), rng)
        sources.follow(plan.shares)
        if all(source < len(plan.shares) and sources.shares[source] for source in set(plan.sources)):
            return np.concatenate((extra, planned))
    raise Shortage("The table has changed since the plan for this batch was made.", 0)
