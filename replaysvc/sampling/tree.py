"""Draws places in the pages in proportion to a weight."""

import math
from collections.abc import Callable

import numpy as np

from replaysvc.core.page_table import PAGE_BITS, enlarge
from replaysvc.core.schema import Array
from replaysvc.sampling.pages import Pages


class WeightTree:
    """Sums of weights by page, by extent and in all, shaped like the pages.

    A sum is always recomputed from its terms and never adjusted, so it cannot drift.
    """

    def __init__(self, pages: Pages, weights_of: Callable[[Array], Array]) -> None:
        self._pages = pages
        self._weights_of = weights_of  # of pages, with a row for each
        self._page_sums: Array = np.zeros(1)
        self._extent_sums: Array = np.zeros(1)
        self._running: Array = np.zeros(2)
        self.total = 0.0

    def set_pages(self, pages: Array, weights: Array) -> None:
        enlarge(self._page_sums, len(self._pages.keys))
        self._page_sums[pages] = weights.sum(axis=1)

    def resum(self, extents: Array) -> None:
        """Bring the sums above the pages up to date, after changes within `extents`."""
        pages = self._pages
        enlarge(self._extent_sums, len(pages.extent_pages))
        self._extent_sums[extents] = self._page_sums[pages.extent_pages[extents]].sum(axis=1)
        self._running = np.zeros(len(pages.extent_order) + 1)
        self._extent_sums[pages.extent_order].cumsum(out=self._running[1:])
        self.total = float(self._running[-1])

    def _find_extents(self, uniforms: Array) -> tuple[Array, Array]:
        """For each number in [0, 1), its extent and how far into that extent's weight it falls."""
        targets = np.minimum(uniforms * self.total, math.nextafter(self.total, 0))
        ranks = self._running.searchsorted(targets, side="right") - 1
        return self._pages.extent_order[ranks], targets - self._running[ranks]

    def draw(self, uniforms: Array) -> Array:
        """A place for each number in [0, 1). The total must be above 0."""
        extents, targets = self._find_extents(uniforms)
        rows = np.arange(len(targets))
        candidates = self._pages.extent_pages.take(extents, axis=0)
        sums = self._page_sums.take(candidates)
        chosen, running = pick(sums, targets)
        targets -= running[rows, chosen] - sums[rows, chosen]
        pages = candidates[rows, chosen].astype(np.int64)
        places: Array = pages << PAGE_BITS | pick(self._weights_of(pages), targets)[0]
        return places


def pick(weights: Array, targets: Array) -> tuple[Array, Array]:
    """In each row, the entry in which the running sum passes the target; and the running sums.

    Targets are clipped to their row, so rounding never picks an entry of weight 0.
    """
    running = weights.cumsum(axis=1, dtype=np.float64)
    clipped = np.minimum(np.maximum(targets, 0), np.nextafter(running[:, -1], 0))
    return (running > clipped[:, None]).argmax(axis=1), running
