"""Picks the rows of a batch under the index lock, and waits when it cannot."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from replaysvc import limits
from replaysvc.engine.state import TableState
from replaysvc.engine.waiting import Caller
from replaysvc.errors import Closed, InvalidRequest, NotEnoughData
from replaysvc.policies import Prioritized, parts_of
from replaysvc.sampling.draw import Drawn, Sources, too_few_distinct
from replaysvc.sampling.queue import OnlineQueue
from replaysvc.sampling.windows import Shape, longest_episode, no_window_message
from replaysvc.schema import Array
from replaysvc.storage import journal
from replaysvc.storage.chunk import ChunkDamage
from replaysvc.storage.chunk_series import ChunkSeries
from replaysvc.weights import importance_weights

T = TypeVar("T")
_MAX_WAIT_SECONDS = 60
_AGES_KEPT = 64


class Plan(NamedTuple):
    """This shard's part in a batch that a client draws from several."""

    sources: bytes
    shares: Sequence[float]
    charge: float


@dataclass
class DrawRequest:
    batch_size: int
    evaluation: bool = False
    seed: Sequence[int] = ()
    beta: float | None = None
    wait: float = 0.0
    plan: Plan | None = None

    def __post_init__(self) -> None:
        limits.check_int("batch_size", self.batch_size, 1, limits.BATCH_SIZE)
        limits.check_int("The number of words in a seed", len(self.seed), 0, 64)
        if self.beta is not None:
            limits.check_float("beta", self.beta, 0, 16)
        self.wait = min(limits.check_timeout(self.wait), _MAX_WAIT_SECONDS)
        if self.plan:
            limits.check_int("The rows of a plan", len(self.plan.sources), 0, self.batch_size)
            limits.check_float("A plan's charge", self.plan.charge, 0, limits.BATCH_STEPS)
            for share in self.plan.shares:
                limits.check_float("A plan's share", share, 0, 1.001)


@dataclass
class Picked:
    """A batch's rows. `chunks` has each row's stream as it was when the row was picked."""

    streams: Array
    starts: Array
    chunks: list[ChunkSeries]
    step_ids: bytes
    probability: Array
    weight: Array
    online: Array
    long_term: Array


class Shortage(Exception):
    """A batch cannot be drawn before at least `steps` more are written."""

    def __init__(self, message: str | Callable[[], str], steps: int, why: str = "too little data") -> None:
        """A message that takes work is given as a function, since most shortages pass unreported."""
        super().__init__()
        self.explain = message if callable(message) else lambda: message
        self.steps = steps
        self.why = why
        self.arrivals = 0


class Picker:
    def __init__(self, state: TableState) -> None:
        self._state = state
        self._rng = np.random.default_rng()

    def until_served(self, attempt: Callable[[], T], wait: float, caller: Caller) -> T:
        """Run `attempt` under a pin, again after each change, until it finds its data."""
        state = self._state
        deadline = time.monotonic() + wait
        with state.learners.visit(caller.name) as waiter:
            while True:
                seen = state.learners.signal.count
                state.check_open()
                if caller.gone:
                    raise Closed("The call was cancelled.")
                try:
                    with state.pins.pinned():
                        return attempt()
                except ChunkDamage as damage:
                    state.check_open()
                    state.quarantine(damage)
                except Shortage as shortage:
                    if time.monotonic() >= deadline:
                        raise NotEnoughData(shortage.explain()) from None
                    waiter.needs_arrivals = shortage.arrivals + shortage.steps
                    state.learners.hold(waiter, shortage.why)
                    state.writers.signal.notify()
                    caller.wait(state.learners.signal, seen, deadline - time.monotonic())

    @contextlib.contextmanager
    def locked(self, request: DrawRequest) -> Iterator[None]:
        """Take the weakest lock that covers what this draw changes."""
        state = self._state
        while True:
            meta = state.meta
            settings, train = meta.settings, not request.evaluation
            zeroes = any(
                isinstance(p, Prioritized) and p.zero_on_sample for _, p in parts_of(settings.selector)
            )
            if train and (zeroes or settings.is_queue):
                lock: contextlib.AbstractContextManager[object] = state.changing()
            elif train and (settings.online or settings.limiter):
                lock = state.writing()
            else:
                lock = state.reading()
            with lock:
                if state.meta is not meta:
                    continue
                try:
                    yield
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
        sides = [state.windows(shape) if shape.length <= state.contents.steps else None, None]
        if reservoir and reservoir.fraction:
            sides[1] = state.windows(shape._replace(splice=reservoir.splice))
        return Sources(sides, [fraction for fraction, _ in parts_of(settings.selector)], reservoir)

    def no_window(self, shape: Shape) -> Shortage:
        state = self._state

        def explain() -> str:
            with state.reading():
                steps, longest = state.contents.steps, self.longest(shape)
            return no_window_message(
                f"The {state.label}", shape, steps, longest, state.meta.settings.capacity
            )

        return Shortage(explain, max(1, shape.length - self.longest(Shape(shape.length))))

    def longest(self, shape: Shape) -> int:
        """The steps of the longest stream, or episode if the shape asks for one. Call under the lock."""
        contents = self._state.contents
        if shape.within_episode:
            return longest_episode(contents.index)
        return max((stream.next - stream.first for stream in contents.streams.values()), default=0)

    def check_limiter(self, request: DrawRequest, cost: int) -> None:
        state = self._state
        if request.evaluation or state.limiter is None:
            return
        inserted, settings = state.contents.index.next_arrival, state.limiter.settings
        if steps := state.limiter.shortfall(inserted, cost):
            raise Shortage(
                f"The rate limit of {state.label} needs {steps} more steps to be written before {cost} can "
                f"be sampled (ratio {settings.ratio:g}, min_steps {settings.min_steps}, {inserted} written).",
                steps,
                "the rate limit",
            )

    def online_queue(self, request: DrawRequest, shape: Shape) -> OnlineQueue | None:
        return None if request.evaluation or shape.frame_stack else self._state.contents.online

    def pick(self, request: DrawRequest, shape: Shape, cost: int, *, distinct: bool = False) -> Picked:
        """Call within `locked`. `cost` is what the batch counts as in sampled steps."""
        state, contents = self._state, self._state.contents
        sources = self.sources(shape)
        if not sources.count:
            raise self.no_window(shape)
        plan = request.plan
        if plan is None:
            self.check_limiter(request, cost)
        fresh: list[tuple[int, int]] = []
        queue = self.online_queue(request, shape)
        if queue and (windows := sources.sides[0]):
            fresh = queue.peek(windows, shape.length, request.batch_size - (len(plan.sources) if plan else 0))
        rng = np.random.default_rng(list(request.seed)) if request.seed else self._rng
        rows = request.batch_size - len(fresh)
        chosen = _follow(plan, sources, rows, rng) if plan else sources.choose(rows, rng)
        drawn = sources.draw_distinct(rows, rng) if distinct else sources.draw(chosen, rng)
        if drawn is None:
            raise too_few_distinct(rows, state.label, sources.count, min(sources.count_possible(), rows - 1))
        streams, ends = contents.index.locate(drawn.slots)
        part = state.meta.settings.prioritized
        beta = 0.0 if part is None else part.beta if request.beta is None else request.beta
        columns = [
            streams,
            ends if shape.frame_stack else ends - (shape.length - 1),
            drawn.probability,
            importance_weights(drawn.probability, beta),
            drawn.sources >= sources.parts,
        ]
        if queue and fresh:
            queue.consume(fresh, shape.length)
            columns = [np.concatenate(pair) for pair in zip(_served_in_order(fresh), columns, strict=True)]
        if not request.evaluation:
            if part:
                self._zero_priorities(drawn, sources.parts, shape)
            self.charge(request, cost)
            state.sampled_ages.append(
                contents.index.next_arrival - 1 - self._last_arrivals(drawn, fresh, shape)
            )
        return self._picked(*columns, online_rows=len(fresh))

    def _last_arrivals(self, drawn: Drawn, fresh: list[tuple[int, int]], shape: Shape) -> Array:
        """Of a batch's first rows, which are enough to show the spread."""
        index = self._state.contents.index
        slots = [index.slot(stream, start + shape.length - 1) for stream, start in fresh[:_AGES_KEPT]]
        arrivals: Array = index.arrivals.take(slots + drawn.slots[: _AGES_KEPT - len(slots)].tolist())
        return arrivals

    def in_order(self, windows: Sequence[tuple[int, int]]) -> Picked:
        """The rows for (stream, start) pairs that were not drawn by chance."""
        return self._picked(*_served_in_order(windows), online_rows=0)

    def _picked(self, *columns: Array, online_rows: int) -> Picked:
        streams, starts, probability, weight, long_term = columns
        state = self._state
        chunks: list[ChunkSeries] = [state.contents.streams[number].chunks for number in streams.tolist()]
        online = np.arange(len(streams)) < online_rows
        ids = state.first_ids(streams, starts)
        return Picked(streams, starts, chunks, ids, probability, weight, online, long_term)

    def charge(self, request: DrawRequest, cost: int) -> None:
        """Count a batch, or with a negative cost take it back."""
        state = self._state
        with state.readers_lock:
            state.counters.sampled += cost
            state.counters.batches += 1 if cost > 0 else -1
        if state.limiter:
            state.limiter.balance -= math.copysign(request.plan.charge, cost) if request.plan else cost
            state.writers.signal.notify()

    @contextlib.contextmanager
    def refunding(self, request: DrawRequest, cost: int) -> Iterator[None]:
        """Take the charge back if the picked batch cannot be read."""
        try:
            yield
        except (ChunkDamage, OSError):
            if not request.evaluation:
                with self._state.writing():
                    self.charge(request, -cost)
            raise

    def _zero_priorities(self, drawn: Drawn, parts: int, shape: Shape) -> None:
        state, index = self._state, self._state.contents.index
        zeroes = [
            isinstance(p, Prioritized) and p.zero_on_sample for _, p in parts_of(state.meta.settings.selector)
        ]
        if not any(zeroes):
            return
        streams, ends = index.locate(drawn.slots[np.array(zeroes)[drawn.sources % parts]])
        span = 1 if shape.frame_stack else shape.length
        streams, positions = streams.repeat(span), (ends[:, None] - np.arange(span)).reshape(-1)
        update = journal.Priorities(streams, positions, np.zeros(len(positions), np.float32))
        state.set_priorities(index.slots(streams, positions), update.values)
        try:
            state.log.append([journal.priorities_entry(update)])
        except OSError:
            state.wants_snapshot = True  # sampling must go on while the disk is full


def _served_in_order(windows: Sequence[tuple[int, int]]) -> list[Array]:
    streams, starts = np.array(windows, np.int64).T
    count = len(windows)
    return [streams, starts, np.ones(count), np.ones(count, np.float32), np.zeros(count, bool)]


def _follow(plan: Plan, sources: Sources, rows: int, rng: np.random.Generator) -> Array:
    """The source of each row. More may be needed than planned, if another learner took the fresh windows."""
    planned = np.frombuffer(plan.sources, np.uint8).astype(np.intp)
    if len(plan.shares) == len(sources.shares):
        extra = sources.choose(rows - len(planned), rng)
        sources.follow(plan.shares)
        if all(source < len(plan.shares) and sources.shares[source] for source in set(plan.sources)):
            return np.concatenate((extra, planned))
    raise Shortage("The table has changed since the plan for this batch was made.", 0)
