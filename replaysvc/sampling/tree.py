"""Draws places in the pages in proportion to a weight."""

import math
from collections.abc import Callable

import numpy as np

from replaysvc.core.page_table import PAGE, PAGE_BITS, enlarge
from replaysvc.core.ranges import changes, unsorted
from replaysvc.core.schema import Array
from replaysvc.sampling.pages import Pages


class WeightTree:
    """Sums of weights by page, by extent and in all, shaped like the pages.

    A sum is always recomputed from its terms and never adjusted, so it cannot drift.
    """

    def __init__(self, pages: Pages, weights_of: Callable[[Array], Array]) -> None:
        self._pages = pages
        self._weights_of = weights_of  # of distinct pages in order, with a row for each
        self._page_sums: Array = np.zeros(1)
        self._extent_sums: Array = np.zeros(1)
        self._running: Array = np.zeros(2)
        self.total = 0.0

    def set_pages(self, pages: Array, sums: Array) -> None:
        enlarge(self._page_sums, len(self._pages.keys))
        self._page_sums[pages] = sums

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
        order = uniforms.argsort()  # so that the rows of one extent or page are together, and share its sums
        extents, targets = self._find_extents(uniforms.take(order))
        candidates = self._pages.extent_pages.take(extents[firsts := changes(extents)], axis=0)
        chosen, targets = _descend(self._page_sums.take(candidates), firsts, targets)
        pages = candidates.take(chosen).astype(np.int64)
        chosen, _ = _descend(self._weights_of(pages[firsts := changes(pages)]), firsts, targets)
        return unsorted(pages << PAGE_BITS | chosen & PAGE - 1, order)


def _descend(weights: Array, firsts: Array, targets: Array) -> tuple[Array, Array]:
    """As `pick`, where targets share rows of PAGE weights, and `firsts` marks each row's first target.

    It gives flat indices, and how far into each one's weight its target falls.
    """
    running, at = weights.cumsum(axis=1, dtype=np.float64), firsts.cumsum() - 1 << PAGE_BITS
    targets = np.minimum(np.maximum(targets, 0), np.nextafter(running.take(at + (PAGE - 1)), 0))
    for bit in reversed(range(PAGE_BITS)):
        at += (running.take(at + ((1 << bit) - 1)) <= targets) << bit
    return at, targets - (running.take(at) - weights.take(at))


def pick(weights: Array, targets: Array) -> Array:
    """In each row, the entry in which the running sum passes the target.

    Targets are clipped to their row, so rounding never picks an entry of weight 0.
    """
    running = weights.cumsum(axis=1, dtype=np.float64)
    clipped = np.minimum(np.maximum(targets, 0), np.nextafter(running[:, -1], 0))
    chosen: Array = (running > clipped[:, None]).argmax(axis=1)
    return chosen
