"""Draws slots of the index in proportion to a weight."""

from collections.abc import Callable

import numpy as np

from replaysvc.sampling.index import PAGE_BITS, StepIndex, grown
from replaysvc.schema import Array


class WeightTree:
    """Sums of weights by page, by extent and in all, shaped like the index.

    A sum is always recomputed from its terms and never adjusted, so it cannot drift.
    """

    def __init__(self, index: StepIndex, weights_of: Callable[[Array], Array]) -> None:
        self._index = index
        self._weights_of = weights_of  # of pages, with a row for each
        self._page_sums: Array = np.zeros(1)
        self._extent_sums: Array = np.zeros(1)
        self._running: Array = np.zeros(2)
        self.total = 0.0

    def set_pages(self, pages: Array, weights: Array) -> None:
        self._page_sums = grown(self._page_sums, len(self._index.flags))
        self._page_sums[pages] = weights.sum(axis=1)

    def settle(self, extents: Array) -> None:
        """Bring the sums above the pages up to date, after changes within `extents`."""
        index = self._index
        self._extent_sums = grown(self._extent_sums, len(index.extent_pages))
        self._extent_sums[extents] = self._page_sums[index.extent_pages[extents]].sum(axis=1)
        self._running = np.zeros(len(index.extent_order) + 1)
        self._extent_sums[index.extent_order].cumsum(out=self._running[1:])
        self.total = float(self._running[-1])

    def draw(self, uniforms: Array) -> Array:
        """A slot for each number in [0, 1). The total must be above 0."""
        targets = np.minimum(uniforms * self.total, np.nextafter(self.total, 0))
        ranks = self._running.searchsorted(targets, side="right") - 1
        targets -= self._running[ranks]
        rows = np.arange(len(targets))
        candidates = self._index.extent_pages[self._index.extent_order[ranks]]
        sums = self._page_sums[candidates]
        chosen, running = pick(sums, targets)
        targets -= running[rows, chosen] - sums[rows, chosen]
        pages = candidates[rows, chosen].astype(np.int64)
        slots: Array = pages << PAGE_BITS | pick(self._weights_of(pages), targets)[0]
        return slots


def pick(weights: Array, targets: Array) -> tuple[Array, Array]:
    """In each row, the entry in which the running sum passes the target; and the running sums.

    Targets are clipped to their row, so rounding never picks an entry of weight 0.
    """
    running = weights.cumsum(axis=1, dtype=np.float64)
    clipped = np.minimum(np.maximum(targets, 0), np.nextafter(running[:, -1], 0))
    return (running > clipped[:, None]).argmax(axis=1), running
