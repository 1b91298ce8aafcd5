"""Each window's exact chance, worked out one window at a time from the selectors' definitions."""

import collections
import math

import numpy as np
from scipy.stats import chisquare

from replaysvc import Mixture, Prioritized, Recency
from replaysvc.core.settings import TableSettings


def assert_frequencies(drawn, chances):
    """A chi-square test of `drawn` against `chances`, with the rare outcomes pooled."""
    counts = collections.Counter(drawn)
    assert all(chances.get(key, 0) > 0 for key in counts)
    observed, expected = [0], [0.0]
    for key in sorted(chances, key=chances.get):
        if expected[-1] >= 20:
            observed.append(0)
            expected.append(0.0)
        observed[-1] += counts[key]
        expected[-1] += chances[key] * len(drawn)
    if len(observed) > 1:
        assert chisquare(observed, expected).pvalue > 1e-5


class Mirror:
    """Writes to a table, and keeps what it should hold in plain Python."""

    def __init__(self, table, episode=7):
        self.table = table
        self.episode = episode
        self.arrivals = {}  # of the live steps, by (worker, t)
        self.priorities = {}
        self.largest = 1.0
        self.inserted = 0
        self.lengths = collections.Counter()
        self.writers = {}

    def write(self, worker, count):
        if worker not in self.writers:
            self.writers[worker] = self.table.writer(worker)
        t = np.arange(self.lengths[worker], self.lengths[worker] + count)
        self.writers[worker].extend(
            {"worker": np.full(count, worker), "t": t, "is_first": t % self.episode == 0}
        )
        self.writers[worker].flush()
        self.lengths[worker] += count
        settings = TableSettings(**vars(self.table.settings))
        initial = getattr(settings.selector.prioritized, "initial", None)
        for position in t.tolist():
            self.arrivals[worker, position] = self.inserted
            self.priorities[worker, position] = self.largest if initial is None else initial
            self.inserted += 1
        self.arrivals = dict(list(self.arrivals.items())[-settings.capacity :])

    def steps_and_ids(self):
        reads = [self.table.read(s.id, s.start, s.stop) for s in self.table.streams()]
        steps = [pair for r in reads for pair in zip(r["worker"].tolist(), r["t"].tolist(), strict=True)]
        assert set(steps) == set(self.arrivals)
        return steps, np.concatenate([read.step_ids for read in reads])

    def prioritize(self, priority_of):
        """`priority_of(worker, t)` is a step's new priority, or None to leave it."""
        steps, ids = self.steps_and_ids()
        given = {row: p for row, step in enumerate(steps) if (p := priority_of(*step)) is not None}
        self.table.update(ids[list(given)], priorities=list(given.values()))
        for row, priority in given.items():
            self.priorities[steps[row]] = priority = float(np.float32(priority))
            self.largest = max(self.largest, priority if math.isfinite(priority) else 0)

    def chances(self, selector, length, within_episode=False):
        windows = [
            (worker, start)
            for worker, start in self.arrivals
            if (worker, start + length - 1) in self.arrivals
            and not (within_episode and start % self.episode + length > self.episode)
        ]
        if isinstance(selector, Mixture):
            parts = [(share, self.chances(part, length, within_episode)) for share, part in selector.parts]
            return {window: sum(share * part[window] for share, part in parts) for window in windows}
        weights = [self._weight(selector, *window, length) for window in windows]
        if math.inf in weights:
            weights = [float(weight == math.inf) for weight in weights]
        if not any(weights):
            weights = [1.0] * len(windows)
        total = math.fsum(weights)
        return {window: weight / total for window, weight in zip(windows, weights, strict=True)}

    def _weight(self, selector, worker, start, length):
        if isinstance(selector, Recency):
            age = self.inserted - 1 - self.arrivals[worker, start + length - 1]
            return (1 + age) ** -selector.exponent
        if isinstance(selector, Prioritized):
            powers = [self.priorities[worker, t] ** selector.exponent for t in range(start, start + length)]
            if math.inf in powers:
                return math.inf
            mean = math.fsum(powers) / length
            return selector.max_fraction * max(powers) + (1 - selector.max_fraction) * mean
        return 1.0

    def check(self, length, *, rows=2000, within_episode=False, beta=None, rtol=1e-9):
        """Compare one large batch's frequencies, probabilities and weights with the exact ones."""
        settings = TableSettings(**vars(self.table.settings))
        chances = self.chances(settings.selector, length, within_episode)
        assert self.table.count_windows(length, within_episode=within_episode) == len(chances)
        batch = self.table.sample(
            rows, length, mode="eval", seed=length, within_episode=within_episode, beta=beta, timeout=0
        )
        assert (np.diff(batch["t"]) == 1).all()
        drawn = starts(batch)
        assert_frequencies(drawn, chances)
        exact = np.array([chances[window] for window in drawn])
        np.testing.assert_allclose(batch.probability, exact, rtol=rtol)
        beta = (
            0
            if settings.selector.prioritized is None
            else settings.selector.prioritized.beta
            if beta is None
            else beta
        )
        weights = (len(chances) * exact) ** -beta
        np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-5)
        return drawn


def starts(batch):
    return list(zip(batch["worker"][:, 0].tolist(), batch["t"][:, 0].tolist(), strict=True))
