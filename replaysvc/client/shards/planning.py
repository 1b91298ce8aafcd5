"""Shares a batch out among shards so that it is what one table holding all their steps would give."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from replaysvc.core.errors import quoted
from replaysvc.core.policies import SamplesPerInsert
from replaysvc.core.rate_limit import RateLimiter
from replaysvc.core.schema import Array
from replaysvc.core.settings import TableSettings
from replaysvc.core.shares import count_possible, share_of, side_shares, too_few_distinct
from replaysvc.v1 import replay_pb2 as pb


class Assignment(NamedTuple):
    shards: Array  # of each row, in the batch's order; the rows from online queues come first
    sources: Array  # of each row, or -1 for those
    shares: Array  # (shards, sources)


def whole_limiter(settings: SamplesPerInsert, measures: Iterable[pb.Measures]) -> tuple[RateLimiter, int]:
    """The rate limit of the whole table, and the steps that it has taken in."""
    inserted, unpaid, balance = 0, 0, 0.0
    for shard in measures:
        inserted += shard.inserted
        unpaid += min(shard.inserted, share_of(settings.min_steps, shard.info.shards))
        balance += shard.balance
    # A shard starts to earn at its share of min_steps, but the table only at all of it.
    balance -= settings.ratio * (min(inserted, settings.min_steps) - unpaid)
    return RateLimiter(settings, balance), inserted


def split_charge(cost: float, balances: Array) -> Array:
    """Take `cost` from the largest balances, levelling them. Losing sight of a shard then matters little."""
    descending = np.sort(balances)[::-1]
    level = ((descending.cumsum() - cost) / np.arange(1, len(balances) + 1)).max()
    charges: Array = np.clip(balances - level, 0, cost)
    return charges


def assign(
    settings: TableSettings,
    measures: Sequence[pb.Measures],
    rows: int,
    rng: np.random.Generator,
    *,
    distinct: bool,
) -> Assignment:
    counts = np.array([list(shard.counts) for shard in measures], np.int64)
    masses = np.array([list(shard.masses) for shard in measures])
    ranks = np.array([list(shard.ranks) for shard in measures])
    masses[ranks < ranks.max(axis=0)] = 0
    fractions = np.array([fraction for fraction, _ in settings.selector.components()])
    sides = side_shares(counts.sum(axis=0).tolist(), settings.reservoir)
    totals = masses.sum(axis=0)
    shares = (
        masses / np.where(totals > 0, totals, 1) * np.outer(sides, fractions / fractions.sum()).reshape(-1)
    )

    fresh = _take_in_turn(np.array([shard.fresh for shard in measures]), rows, rng)
    odds = shares.copy()
    if settings.reservoir and settings.reservoir.per_batch:
        odds.reshape(len(measures), 2, -1)[:, int(rng.random() >= sides[1])] = 0
    if distinct:
        # A server of release 0.1 does not say which windows have a chance.
        possible = np.array([list(m.possible) or np.repeat(list(m.counts), len(fractions)) for m in measures])
        available = count_possible(possible, shares)
        if rows > available.sum():
            label = f"table {quoted(measures[0].info.table)}"
            raise too_few_distinct(rows, label, int(counts.sum()), int(available.sum()))
        uniform = settings.selector.weighs_alike and settings.reservoir is None
        shards = _distinct_shards(odds.sum(axis=1), available, rows, rng, uniform=uniform)
        return Assignment(shards, shares.argmax(axis=1)[shards], shares)
    running = odds.cumsum()
    chosen = (running / running[-1]).searchsorted(rng.random(rows - len(fresh)), side="right")
    shards, sources = np.divmod(chosen, shares.shape[1])
    return Assignment(np.append(fresh, shards), np.append(np.full(len(fresh), -1), sources), shares)


def _take_in_turn(available: Array, rows: int, rng: np.random.Generator) -> Array:
    """Up to `rows` shard indices, one from each in turn. The first turn is random, so that none starves."""
    order = rng.permutation(len(available))
    turns = np.concatenate([np.arange(count) for count in available[order]])
    taken: Array = np.repeat(order, available[order])[np.argsort(turns, kind="stable")][:rows]
    return taken


def _distinct_shards(
    odds: Array, available: Array, rows: int, rng: np.random.Generator, *, uniform: bool
) -> Array:
    """Exact for a uniform draw. Otherwise a shard keeps its odds until it has no row left."""
    if uniform:
        picks = rng.choice(int(available.sum()), rows, replace=False)
        shards: Array = available.cumsum().searchsorted(picks, side="right")
        return shards
    taken = np.zeros(len(odds), np.int64)
    while (missing := rows - taken.sum()) > 0:
        left = odds * (taken < available)
        left = left if left.any() else (available - taken).astype(float)
        taken = np.minimum(taken + rng.multinomial(missing, left / left.sum()), available)
    return rng.permutation(np.repeat(np.arange(len(odds)), taken))
