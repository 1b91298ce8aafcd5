"""A window's chance follows the priorities of its steps."""

from collections.abc import Callable

import numpy as np

from replaysvc.core.page_table import PAGE, enlarge
from replaysvc.core.policies import Prioritized
from replaysvc.core.schema import Array
from replaysvc.sampling.page_windows import PageWindows, with_neighbours
from replaysvc.sampling.selectors.protocol import Mass
from replaysvc.sampling.selectors.uniform import PagedSelector
from replaysvc.sampling.tree import WeightTree
from replaysvc.sampling.valid import ValidWindows

_LARGEST_WEIGHT = 1e280  # so that no sum of finite priorities overflows


def powers(priorities: Array, exponent: float) -> Array:
    """The weights of single steps."""
    weights: Array = priorities.astype(np.float64)
    if exponent <= 7:
        return np.power(weights, exponent, out=weights)
    with np.errstate(over="ignore"):
        np.power(weights, exponent, out=weights)
    return np.minimum(weights, _LARGEST_WEIGHT, out=weights, where=np.isfinite(priorities))


class PrioritizedSelector(PagedSelector):
    """It keeps only each page's sum of weights, and weighs the windows of a drawn page anew.

    So a further window length costs almost no memory. Infinite weights, if any, share all the chance.
    """

    def __init__(self, options: Prioritized, valid: ValidWindows) -> None:
        super().__init__(options, valid)
        self._options = options
        self._span = 1 if valid.shape.frame_stack else valid.shape.length  # the steps whose priorities count
        self._positive: Array = np.zeros(1, np.uint8)  # by page: the windows whose weight is above 0
        self._finite = WeightTree(self._pages, self._weigh_pages)
        self._infinite = WeightTree(self._pages, lambda pages: np.isinf(self._weigh_pages(pages)))

    def _blend(self, over_window: Callable[[np.ufunc], Array]) -> Array:
        """Of each window's largest power and their mean. A share of 0 is left out, since 0 * inf is NaN."""
        share = self._options.max_fraction
        if self._span == 1:
            return over_window(np.add)
        mean = (1 - share) / self._span * over_window(np.add) if share < 1 else 0
        blended: Array = share * over_window(np.maximum) + mean if share > 0 else np.asarray(mean)
        return blended

    def _weigh(self, windows: PageWindows) -> Array:
        """A row for each page, with each window's weight at its last step."""
        assert self._pages.priorities is not None
        keys, pages = windows.keys, windows.pages
        if self._span > 1:
            pages = self._pages.pages(keys := with_neighbours(keys, -(-(self._span - 1) // PAGE), 0))
        steps = powers(self._pages.priorities.take(pages, 0).reshape(-1), self._options.exponent)
        weights = self._blend(lambda combine: _trailing(combine, steps, self._span)).reshape(-1, PAGE)
        if len(keys) > len(windows.keys):
            weights = weights[keys.searchsorted(windows.keys)]
        weights[~windows.valid] = 0
        return weights

    def _weigh_pages(self, pages: Array) -> Array:
        return self._weigh(PageWindows.of(self._valid, self._pages.keys[pages], pages))

    def update(self, change: PageWindows) -> None:
        pages, weights = change.pages, self._weigh(change)
        enlarge(self._positive, len(self._pages.keys))
        self._positive[pages] = (weights > 0).sum(axis=1, dtype=np.uint8)
        self._finite.set_pages(pages, sums := weights.sum(axis=1))
        infinite = np.isinf(sums)
        self._infinite.set_pages(pages, np.isinf(weights).sum(axis=1) if infinite.any() else infinite)

    def resum(self, extents: Array) -> None:
        self._finite.resum(extents)
        self._infinite.resum(extents)

    def masses(self) -> list[Mass]:
        if self._infinite.total:
            return [Mass(self._infinite.total, 2)]
        return [Mass(self._finite.total, 1)] if self._finite.total else super().masses()

    def possible(self) -> list[int]:
        positive = self._infinite.total or self._positive[self._pages.in_order()].sum()
        return [int(positive)] if positive else super().possible()

    def _draw(self, uniforms: Array) -> Array:
        tree = self._infinite if self._infinite.total else self._finite
        return self._ends_at(tree.draw(uniforms)) if tree.total else super()._draw(uniforms)

    def _chance(self, ends: Array) -> Array:
        assert self._pages.priorities is not None
        places = self._places_of((ends[:, None] - np.arange(self._span)).reshape(-1))
        steps = powers(self._pages.priorities.take(places), self._options.exponent)
        weights = self._blend(lambda combine: combine.reduce(steps.reshape(len(ends), self._span), axis=1))
        if self._infinite.total:
            return np.isinf(weights) / self._infinite.total
        return weights / self._finite.total if self._finite.total else super()._chance(ends)


def _trailing(combine: np.ufunc, values: Array, span: int) -> Array:
    """Combine each value with the `span - 1` before it, by doubling.

    Differences of a running sum would be faster, but lose a small priority beside a large one.
    """
    if span == 1:
        return values
    result, covered = None, 0
    doubled, width = values, 1
    while width <= span:
        if span & width:
            if result is None:
                result = doubled.copy()
            else:
                combine(result[covered:], doubled[:-covered], out=result[covered:])
            covered += width
        if 2 * width <= span:
            wider = doubled.copy()
            combine(doubled[width:], doubled[:-width], out=wider[width:])
            doubled = wider
        width *= 2
    assert result is not None
    return result
