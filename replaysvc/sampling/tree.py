"""Draws slots of the index in proportion to a weight."""

import math
from collections.abc import Callable

import numpy as np

from replaysvc.core.schema import Array
from replaysvc.sampling.index import PAGE, PAGE_BITS, StepIndex, grown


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

    def resum(self, extents: Array) -> None:
        """Bring the sums above the pages up to date, after changes within `extents`."""
        index = self._index
        self._extent_sums = grown(self._extent_sums, len(index.extent_pages))
        self._extent_sums[extents] = self._page_sums[index.extent_pages[extents]].sum(axis=1)
        self._running = np.zeros(len(index.extent_order) + 1)
        self._extent_sums[index.extent_order].cumsum(out=self._running[1:])
        self.total = float(self._running[-1])

    def _find_extents(self, uniforms: Array) -> tuple[Array, Array]:
        """For each number in [0, 1), its extent and how far into that extent's weight it falls."""
        targets = np.minimum(uniforms * self.total, math.nextafter(self.total, 0))
        ranks = self._running.searchsorted(targets, side="right") - 1
        return self._index.extent_order[ranks], targets - self._running[ranks]

    def draw(self, uniforms: Array) -> Array:
        """A slot for each number in [0, 1). The total must be above 0."""
        extents, targets = self._find_extents(uniforms)
        rows = np.arange(len(targets))
        candidates = self._index.extent_pages.take(extents, axis=0)
        sums = self._page_sums.take(candidates)
        chosen, running = pick(sums, targets)
        targets -= running[rows, chosen] - sums[rows, chosen]
        pages = candidates[rows, chosen].astype(np.int64)
        slots: Array = pages << PAGE_BITS | pick(self._weights_of(pages), targets)[0]
        return slots


class CountTree(WeightTree):
    """For weights of 0 and 1. Whole numbers need no clipping, and a full page needs no search."""

    def __init__(self, index: StepIndex, weights_of: Callable[[Array], Array]) -> None:
        super().__init__(index, weights_of)
        self._running_in_extent: Array = np.zeros((1, PAGE), np.int16)

    def resum(self, extents: Array) -> None:
        super().resum(extents)
        extent_pages = self._index.extent_pages
        self._running_in_extent = grown(self._running_in_extent, len(extent_pages))
        self._running_in_extent[extents] = self._page_sums[extent_pages[extents]].cumsum(axis=1)

    def draw(self, uniforms: Array) -> Array:
        extents, targets = self._find_extents(uniforms)
        ranks = targets.astype(np.int16)
        chosen = (self._running_in_extent.take(extents, axis=0) > ranks[:, None]).argmax(axis=1)
        places = extents << PAGE_BITS | chosen
        pages = self._index.extent_pages.take(places).astype(np.int64)
        counts = self._page_sums.take(pages).astype(np.int16)
        ranks -= self._running_in_extent.take(places) - counts
        if len(partial := (counts < PAGE).nonzero()[0]):
            # The places of the ones in these pages, end to end.
            ones = self._weights_of(pages[partial]).reshape(-1).nonzero()[0]
            counts = counts[partial]
            ranks[partial] = ones[counts.cumsum() - counts + ranks[partial]] & PAGE - 1
        slots: Array = pages << PAGE_BITS | ranks
        return slots


def pick(weights: Array, targets: Array) -> tuple[Array, Array]:
    """In each row, the entry in which the running sum passes the target; and the running sums.

    Targets are clipped to their row, so rounding never picks an entry of weight 0.
    """
    running = weights.cumsum(axis=1, dtype=np.float64)
    clipped = np.minimum(np.maximum(targets, 0), np.nextafter(running[:, -1], 0))
    return (running > clipped[:, None]).argmax(axis=1), running
