"""Random batches: each row picks a side (the FIFO or the reservoir) and a part of the selector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaysvc.errors import InvalidRequest
from replaysvc.policies import Reservoir, side_shares
from replaysvc.sampling.windows import WindowSet
from replaysvc.schema import Array

_ROUNDS_BEFORE_LISTING = 8


@dataclass
class Drawn:
    slots: Array
    sources: Array  # side * parts + part
    probability: Array


class Sources:
    """The window sets of both sides, and the share of the rows that each of their parts gets."""

    def __init__(
        self, sides: Sequence[WindowSet | None], fractions: Sequence[float], reservoir: Reservoir | None
    ) -> None:
        self.sides = sides
        self.parts = len(fractions)
        counts = [side.count if side else 0 for side in sides]
        self._per_batch = reservoir is not None and reservoir.per_batch
        self.counts = counts
        self._side_shares = side_shares(counts, reservoir)
        self.count = sum(count for count, share in zip(counts, self._side_shares, strict=True) if share)
        total = sum(fractions)
        self.shares = [side * fraction / total for side in self._side_shares for fraction in fractions]

    def follow(self, shares: Sequence[float]) -> None:
        """Take the shares of a draw across shards, in which these sources are only some of many."""
        self.shares = [
            share if self.counts[source // self.parts] else 0.0 for source, share in enumerate(shares)
        ]
        fifo, long_term = sum(self.shares[: self.parts]), sum(self.shares[self.parts :])
        self._side_shares, self._per_batch = (fifo, long_term), False

    def choose(self, rows: int, rng: np.random.Generator) -> Array:
        """A source for each row."""
        if self.shares[0] == 1:
            return np.zeros(rows, np.intp)
        shares = np.array(self.shares).reshape(2, -1)
        if self._per_batch:
            shares[int(rng.random() >= self._side_shares[1])] = 0
        running = shares.cumsum()
        sources: Array = (running / running[-1]).searchsorted(rng.random(rows), side="right")
        return sources

    def draw(self, sources: Array, rng: np.random.Generator) -> Drawn:
        uniforms = rng.random(len(sources))
        if self.shares[0] == 1:  # the usual table, with one selector and no reservoir
            slots = self._side(0).draw(0, uniforms)
            return Drawn(slots, sources, np.zeros(len(slots)) + self._side(0).chance(0, slots))
        slots = np.empty(len(sources), np.int64)
        for source in set(sources.tolist()):
            side, part = divmod(source, self.parts)
            rows = sources == source
            slots[rows] = self._side(side).draw(part, uniforms[rows])
        return Drawn(slots, sources, self._probability(slots, sources >= self.parts))

    def _side(self, side: int) -> WindowSet:
        windows = self.sides[side]
        assert windows is not None
        return windows

    def _probability(self, slots: Array, long_term: Array) -> Array:
        probability = np.zeros(len(slots))
        for source, share in enumerate(self.shares):
            if share:
                side, part = divmod(source, self.parts)
                rows = long_term == side
                probability[rows] += share * self._side(side).chance(part, slots[rows])
        return probability

    def possible(self) -> list[int]:
        """For each source, the windows to which it gives a chance."""
        return [side.possible(part) if side else 0 for side in self.sides for part in range(self.parts)]

    def count_possible(self) -> int:
        return int(count_possible(np.array(self.possible()), np.array(self.shares)))

    def draw_distinct(self, rows: int, rng: np.random.Generator) -> Drawn | None:
        """Draw without replacement, or return None if fewer than `rows` windows have a chance.

        `probability` stays that of a single draw.
        """
        if rows > self.count:
            return None
        # Dropping repeats from a series of draws is the same as drawing from what is left.
        slots, sources = np.empty(0, np.int64), np.empty(0, np.intp)
        chosen = self.choose(rows * _ROUNDS_BEFORE_LISTING, rng)
        for some in chosen.reshape(_ROUNDS_BEFORE_LISTING, rows):
            more = self.draw(some, rng)
            slots, sources = _first_of_each(np.append(slots, more.slots), np.append(sources, some), rows)
            if len(slots) == rows:
                break
        else:
            rest, rest_sources = self._all_in_drawn_order(rng)
            slots, sources = _first_of_each(np.append(slots, rest), np.append(sources, rest_sources), rows)
            if len(slots) < rows:
                return None
        return Drawn(slots, sources, self._probability(slots, sources >= self.parts))

    def _all_in_drawn_order(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Every window that has a chance, ordered by an exponential race."""
        listed = {side: self._side(side).all_slots() for side in (0, 1) if self._side_shares[side]}
        slots = np.concatenate(list(listed.values()))
        sides = np.repeat(list(listed), [len(some) for some in listed.values()])
        times, chances = rng.exponential(size=len(slots)), self._probability(slots, sides == 1)
        with np.errstate(divide="ignore", over="ignore"):
            order = np.lexsort((times, times / chances))
        order = order[chances[order] > 0]
        return slots[order], sides[order] * self.parts


def count_possible(possible: Array, shares: Array) -> Array:
    """The windows that have a chance, from those of each source along the last axis.

    The parts of one side share their priorities, so the windows of one include those of the others.
    """
    counts: Array = (possible * (shares > 0)).reshape(*shares.shape[:-1], 2, -1).max(axis=-1).sum(axis=-1)
    return counts


def too_few_distinct(rows: int, table: str, count: int, possible: int) -> InvalidRequest:
    has = f"{possible}" if count < rows else f"{count}, but only {possible} whose chance is above 0"
    return InvalidRequest(
        f"{rows} transitions cannot be drawn without replacement from the {table}, which has {has}. "
        "Ask for fewer, or pass replace=True."
    )


def _first_of_each(slots: Array, sources: Array, limit: int) -> tuple[Array, Array]:
    firsts = np.sort(np.unique(slots, return_index=True)[1])[:limit]
    return slots[firsts], sources[firsts]
