"""Every window is equally likely."""

from collections.abc import Sequence

import numpy as np

from replaysvc.core.policies import Selector
from replaysvc.core.schema import Array
from replaysvc.sampling.selectors.protocol import Mass, Picks, Rows, WindowSelector
from replaysvc.sampling.valid import Change, ValidWindows


class UniformSelector(WindowSelector):
    """Also the base of the selectors that weigh windows, since those are uniform while every weight is 0."""

    def __init__(self, options: Selector, valid: ValidWindows) -> None:
        self._valid = valid

    def update(self, change: Change) -> None:
        pass  # the valid windows are counted already

    def resum(self, extents: Array) -> None:
        pass

    def pick(self, rows: Rows) -> Picks:
        slots = self._draw(rows.uniforms)
        return Picks(slots, self.probability(slots, rows.shares))

    def probability(self, slots: Array, shares: Sequence[float]) -> Array:
        return shares[0] * self._chance(slots)

    def masses(self) -> list[Mass]:
        return [Mass(self._valid.count)]

    def possible(self) -> list[int]:
        return [self._valid.count]

    def _draw(self, uniforms: Array) -> Array:
        return self._valid.counts.draw(uniforms)

    def _chance(self, slots: Array) -> Array:
        return np.full(len(slots), 1 / self._valid.count)
