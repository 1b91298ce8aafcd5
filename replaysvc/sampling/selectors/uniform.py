"""Every window is equally likely."""

from collections.abc import Sequence

import numpy as np

from replaysvc.core.policies import Selector
from replaysvc.core.schema import Array
from replaysvc.sampling.index import split_keys, step_keys
from replaysvc.sampling.page_windows import PageWindows
from replaysvc.sampling.selectors.protocol import Mass, Picks, Rows, WindowSelector
from replaysvc.sampling.valid import ValidWindows


class UniformSelector(WindowSelector):
    """Also the base of the selectors that weigh windows, since those are uniform while every weight is 0."""

    def __init__(self, options: Selector, valid: ValidWindows) -> None:
        self._valid = valid

    def update(self, change: PageWindows) -> None:
        pass  # the valid windows are counted already

    def resum(self, extents: Array) -> None:
        pass

    def pick(self, rows: Rows) -> Picks:
        ends = self._draw(rows.uniforms)
        return Picks(ends, self.probability(ends, rows.shares))

    def probability(self, ends: Array, shares: Sequence[float]) -> Array:
        return shares[0] * self._chance(ends)

    def masses(self) -> list[Mass]:
        return [Mass(self._valid.count)]

    def possible(self) -> list[int]:
        return [self._valid.count]

    def _draw(self, uniforms: Array) -> Array:
        count = self._valid.count
        return self._valid.at(np.minimum((uniforms * count).astype(np.int64), count - 1))

    def _chance(self, ends: Array) -> Array:
        return np.full(len(ends), 1 / self._valid.count)


class PagedSelector(UniformSelector):
    """The base of the selectors that keep a value for each step, in the index's pages."""

    def __init__(self, options: Selector, valid: ValidWindows) -> None:
        super().__init__(options, valid)
        self._index = valid.index
        assert valid.index.pages is not None
        self._pages = valid.index.pages

    def _ends_at(self, places: Array) -> Array:
        numbers, positions = self._pages.locate(places)
        return step_keys(self._index.slots(numbers), positions)

    def _places_of(self, ends: Array) -> Array:
        slots, positions = split_keys(ends)
        return self._pages.places(self._index.numbers[slots], positions)
