"""The weights of windows under `Prioritized`."""

import numpy as np

from replaysvc.policies import Prioritized
from replaysvc.sampling.index import PAGE, StepIndex, grown
from replaysvc.sampling.tree import WeightTree
from replaysvc.schema import Array

_LARGEST_WEIGHT = 1e280  # so that no sum of finite priorities overflows


class PriorityWeights:
    """One weight for each window, at its last step."""

    def __init__(self, index: StepIndex, selector: Prioritized, span: int) -> None:
        self._index = index
        self._selector = selector
        self._span = span  # the steps of a window whose priorities count
        self._weights: Array = np.zeros((1, PAGE))
        self._positive: Array = np.zeros(1, np.uint8)  # by page: the windows whose weight is above 0
        self._finite = WeightTree(index, lambda pages: self._weights[pages])
        self._infinite = WeightTree(index, lambda pages: np.isinf(self._weights[pages]))

    def recompute(self, context: Array, wanted: Array, pages: Array, valid: Array) -> None:
        """Weigh `pages`, which are the `wanted` rows of the consecutive pages `context`."""
        assert self._index.priorities is not None
        priorities = self._index.priorities[context].reshape(-1).astype(np.float64)
        exponent, max_fraction = self._selector.exponent, self._selector.max_fraction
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
        self._weights = grown(self._weights, len(self._index.flags))
        self._weights[pages] = weights
        self._positive = grown(self._positive, len(self._index.flags))
        self._positive[pages] = (weights > 0).sum(axis=1)
        self._finite.set_pages(pages, weights)
        self._infinite.set_pages(pages, np.isinf(weights))

    def settle(self, extents: Array) -> None:
        self._finite.settle(extents)
        self._infinite.settle(extents)

    @property
    def unbounded(self) -> bool:
        """Whether some windows are infinite. They then share all of the chance."""
        return self._infinite.total > 0

    @property
    def total(self) -> float:
        return self._infinite.total or self._finite.total

    def count_possible(self) -> int:
        return int(self._infinite.total or self._positive[self._index.all_pages()].sum())

    def draw(self, uniforms: Array) -> Array:
        return (self._infinite if self.unbounded else self._finite).draw(uniforms)

    def chance(self, slots: Array) -> Array:
        weights: Array = self._weights.take(slots)
        return (np.isinf(weights) if self.unbounded else weights) / self.total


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
