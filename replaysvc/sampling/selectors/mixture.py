"""Each row is drawn by one of several selectors."""

from collections.abc import Sequence

import numpy as np

from replaysvc.core.schema import Array
from replaysvc.sampling.page_windows import PageWindows
from replaysvc.sampling.selectors.protocol import Mass, Picks, Rows, WindowSelector


class MixtureSelector(WindowSelector):
    def __init__(self, components: Sequence[WindowSelector]) -> None:
        self._components = components

    def update(self, change: PageWindows) -> None:
        for component in self._components:
            component.update(change)

    def resum(self, extents: Array) -> None:
        for component in self._components:
            component.resum(extents)

    def pick(self, rows: Rows) -> Picks:
        ends = np.empty(len(rows.uniforms), np.int64)
        for number in set(rows.components.tolist()):
            own = rows.components == number
            ends[own] = (
                self._components[number].pick(Rows(rows.components[own], rows.uniforms[own], [1])).ends
            )
        return Picks(ends, self.probability(ends, rows.shares))

    def probability(self, ends: Array, shares: Sequence[float]) -> Array:
        """A window's chance is the sum over all components, whichever one drew it."""
        pairs = zip(self._components, shares, strict=True)
        return sum((one.probability(ends, [share]) for one, share in pairs if share), np.zeros(len(ends)))

    def masses(self) -> list[Mass]:
        return [mass for component in self._components for mass in component.masses()]

    def possible(self) -> list[int]:
        return [count for component in self._components for count in component.possible()]
