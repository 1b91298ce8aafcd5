"""Shares a batch's rows among its sources. A source is one component of the selector on one side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaysvc.core.policies import Reservoir
from replaysvc.core.schema import Array
from replaysvc.core.shares import count_possible, side_shares
from replaysvc.sampling.selectors.protocol import Mass, Rows, WindowSelector
from replaysvc.sampling.windows import WindowSet

_ROUNDS_BEFORE_LISTING = 8


@dataclass
class Drawn:
    ends: Array  # each window's last step, as a step key
    sources: Array  # side * components + component, where side 0 is the FIFO and 1 the reservoir
    probability: Array


class Sources:
    """The window sets of both sides, and the share of the rows that each source gets."""

    def __init__(
        self, sides: Sequence[WindowSet | None], fractions: Sequence[float], reservoir: Reservoir | None
    ) -> None:
        self.sides = sides
        self.components = len(fractions)
        counts = [side.valid.count if side else 0 for side in sides]
        self._per_batch = reservoir is not None and reservoir.per_batch
        self.counts = counts
        self._side_shares = side_shares(counts, reservoir)
        self.count = sum(count for count, share in zip(counts, self._side_shares, strict=True) if share)
        total = sum(fractions)
        self.shares = [side * fraction / total for side in self._side_shares for fraction in fractions]

    def follow(self, shares: Sequence[float]) -> None:
        """Take the shares of a draw across shards, in which these sources are only some of many."""
        self.shares = [
            share if self.counts[source // self.components] else 0.0 for source, share in enumerate(shares)
        ]
        fifo, long_term = sum(self.shares[: self.components]), sum(self.shares[self.components :])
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

    def draw(self, sources: Array, rng: np.random.Generator, stride: int = 0) -> Drawn:
        uniforms, (sides, components) = rng.random(len(sources)), np.divmod(sources, self.components)
        if not sides.any():  # as in the usual table, which has no reservoir
            ends, probability = self._selector(0).pick(Rows(components, uniforms, self._shares_of(0), stride))
            return Drawn(ends, sources, probability)
        ends, probability = np.empty(len(sources), np.int64), np.empty(len(sources))
        for side in set(sides.tolist()):
            own = sides == side
            rows = Rows(components[own], uniforms[own], self._shares_of(side))
            ends[own], probability[own] = self._selector(side).pick(rows)
        return Drawn(ends, sources, probability)

    def _selector(self, side: int) -> WindowSelector:
        windows = self.sides[side]
        assert windows is not None
        return windows.selector

    def _shares_of(self, side: int) -> list[float]:
        return self.shares[side * self.components : (side + 1) * self.components]

    def _probability(self, ends: Array, long_term: Array) -> Array:
        probability = np.zeros(len(ends))
        for side in set(long_term.tolist()):
            own = long_term == side
            probability[own] = self._selector(side).probability(ends[own], self._shares_of(side))
        return probability

    def masses(self) -> list[Mass]:
        """Of each source."""
        return [
            m
            for side in self.sides
            for m in (side.selector.masses() if side else [Mass(0)] * self.components)
        ]

    def possible(self) -> list[int]:
        """For each source, the windows to which it gives a chance."""
        return [
            n for side in self.sides for n in (side.selector.possible() if side else [0] * self.components)
        ]

    def count_possible(self) -> int:
        return int(count_possible(np.array(self.possible()), np.array(self.shares)))

    def draw_distinct(self, rows: int, rng: np.random.Generator) -> Drawn | None:
        """Draw without replacement, or return None if fewer than `rows` windows have a chance.

        `probability` stays that of a single draw.
        """
        if rows > self.count:
            return None
        # Dropping repeats from a series of draws is the same as drawing from what is left.
        ends, sources = np.empty(0, np.int64), np.empty(0, np.intp)
        chosen = self.choose(rows * _ROUNDS_BEFORE_LISTING, rng)
        for some in chosen.reshape(_ROUNDS_BEFORE_LISTING, rows):
            more = self.draw(some, rng)
            ends, sources = _first_of_each(np.append(ends, more.ends), np.append(sources, some), rows)
            if len(ends) == rows:
                break
        else:
            rest, rest_sources = self._all_in_drawn_order(rng)
            ends, sources = _first_of_each(np.append(ends, rest), np.append(sources, rest_sources), rows)
            if len(ends) < rows:
                return None
        return Drawn(ends, sources, self._probability(ends, sources >= self.components))

    def _all_in_drawn_order(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Every window that has a chance, ordered by an exponential race."""
        listed = {
            n: side.valid.at(np.arange(side.valid.count))
            for n, side in enumerate(self.sides)
            if side and self._side_shares[n]
        }
        ends = np.concatenate(list(listed.values()))
        sides = np.repeat(list(listed), [len(some) for some in listed.values()])
        times, chances = rng.exponential(size=len(ends)), self._probability(ends, sides == 1)
        with np.errstate(divide="ignore", over="ignore"):
            order = np.lexsort((times, times / chances))
        order = order[chances[order] > 0]
        return ends[order], sides[order] * self.components


def _first_of_each(ends: Array, sources: Array, limit: int) -> tuple[Array, Array]:
    firsts = np.sort(np.unique(ends, return_index=True)[1])[:limit]
    return ends[firsts], sources[firsts]
