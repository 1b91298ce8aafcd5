"""A window's chance follows the priorities of its steps."""

import numpy as np

from replaysvc.core.policies import Prioritized
from replaysvc.core.schema import Array
from replaysvc.sampling.pages import PAGE, enlarge
from replaysvc.sampling.selectors.protocol import Change, Mass
from replaysvc.sampling.selectors.uniform import PagedSelector
from replaysvc.sampling.tree import WeightTree
from replaysvc.sampling.valid import ValidWindows

_LARGEST_WEIGHT = 1e280  # so that no sum of finite priorities overflows


class PrioritizedSelector(PagedSelector):
    """It keeps a weight for each window, at its last step. Infinite ones, if any, share all the chance."""

    def __init__(self, options: Prioritized, valid: ValidWindows) -> None:
        super().__init__(options, valid)
        self._options = options
        self._span = 1 if valid.shape.frame_stack else valid.shape.length  # the steps whose priorities count
        self._weights: Array = np.zeros((1, PAGE))
        self._positive: Array = np.zeros(1, np.uint8)  # by page: the windows whose weight is above 0
        self._finite = WeightTree(self._pages, lambda pages: self._weights[pages])
        self._infinite = WeightTree(self._pages, lambda pages: np.isinf(self._weights[pages]))

    def update(self, change: Change) -> None:
        pages, valid, context, wanted = change
        assert self._pages.priorities is not None
        priorities = self._pages.priorities[context].reshape(-1).astype(np.float64)
        exponent, max_fraction = self._options.exponent, self._options.max_fraction
        with np.errstate(over="ignore"):
            powers = priorities**exponent
        if exponent > 7:
            np.minimum(powers, _LARGEST_WEIGHT, out=powers, where=np.isfinite(priorities))
        # A share of 0 is left out, since 0 * inf is NaN.
        blended = np.zeros(len(powers))
        if max_fraction > 0:
            blended += max_fraction * _trailing(np.maximum, powers, self._span)
        if max_fraction < 1:
            blended += (1 - max_fraction) / self._span * _trailing(np.add, powers, self._span)
        weights = np.where(valid, blended.reshape(-1, PAGE)[wanted], 0.0)
        enlarge(self._weights, len(self._pages.keys))
        self._weights[pages] = weights
        enlarge(self._positive, len(self._pages.keys))
        self._positive[pages] = (weights > 0).sum(axis=1)
        self._finite.set_pages(pages, weights)
        self._infinite.set_pages(pages, np.isinf(weights))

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
        weights: Array = self._weights.take(self._places_of(ends))
        if self._infinite.total:
            return np.isinf(weights) / self._infinite.total
        return weights / self._finite.total if self._finite.total else super()._chance(ends)


def _trailing(combine: np.ufunc, values: Array, span: int) -> Array:
    """Combine each value with the `span - 1` before it, by doubling.

    Differences of a running sum would be faster, but lose a small priority beside a large one.
    """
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
